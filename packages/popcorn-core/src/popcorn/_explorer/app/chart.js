// What every chart shares: it fits its box, and it has a table with the same numbers.

import {disclosure, h} from "dom";

const STYLE = {fontFamily: "inherit", fontSize: "11px", overflow: "visible"};

/** `options` gives Plot's options for a width, and `asTable` builds the table. */
export function chart(label, options, asTable) {
  const box = h("div", {class: "chart", role: "img", "aria-label": `${label}. The table below has the same numbers.`});
  let drawnAt = 0;
  const observer = new ResizeObserver(() => {
    const width = box.clientWidth;
    if (!box.isConnected) return observer.disconnect();
    if (!width || width === drawnAt) return;
    drawnAt = width;
    box.replaceChildren(Plot.plot({width, style: STYLE, ...options(width)}));
    for (const link of box.querySelectorAll("a")) link.tabIndex = -1; // the table has them too
  });
  observer.observe(box);
  // The height is held from the start, so that drawing the chart does not move the page.
  box.style.height = `${options(0).height}px`;
  return [box, disclosure(label, "Table", asTable)];
}

/** Room for the longest of an axis's labels, within a share of the chart. */
export const marginFor = (labels, width) => Math.min(width * 0.45, 16 + 6.6 * d3.max(labels, (label) => label.length));
