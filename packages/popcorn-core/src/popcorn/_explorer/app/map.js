// Who wins where: a row for each model's dimensions, and a column for each size of call.

import {decodes} from "data";
import {h, scroller} from "dom";
import * as format from "format";
import {look, named} from "looks";
import {MEASURES} from "measures";
import {speedup} from "ranking";
import {href} from "view";

export const modelOf = (c) => format.dimsText(c.model);
export const sizeOf = (c) => format.dimsText(c.size);
export const cellHref = (c) => href({model: modelOf(c), size: sizeOf(c)});

const volume = (c) => c.size.reduce((product, [, n]) => product * n, 1);
const bySize = (a, b) => decodes(b) - decodes(a) || volume(a) - volume(b);

export const byDims = (a, b) => a.model.map(([, n], i) => n - b.model[i]?.[1]).find(Boolean) ?? bySize(a, b);

/** `results` are timed, and their cases differ only in dimensions. `shown` says what goes into the cells. */
export function winnersMap(results, shown) {
  const {selected} = shown;
  const byCase = d3.group(results, (result) => result.case);
  const cases = [...byCase.keys()];
  const models = d3.groups(cases.toSorted(byDims), modelOf).map(([, own]) => own);
  const sizes = d3.groups(cases.toSorted(bySize), sizeOf);
  // Models with other dimensions, such as a window, cannot share a heading.
  const isUniform = new Set(cases.map((c) => format.dimNames(c.model))).size === 1;

  const row = (own) => {
    const cells = sizes.map(([size]) => [selected, ...own].find((c) => own.includes(c) && sizeOf(c) === size));
    const heading = (isUniform ? format.dimSizes : format.dimsText)(own[0].model) || "all";
    return h(
      "tr",
      {class: own.includes(selected) && "selected"},
      h("th", {scope: "row"}, heading),
      cells.map((c) => h("td", {}, c && cell(c, byCase.get(c), shown))),
    );
  };
  const corner = h("th", {scope: "col", rowspan: 2}, isUniform ? format.dimNames(selected.model) : "model");
  const names = h("th", {scope: "colgroup", colspan: sizes.length}, h("span", {}, format.dimNames(selected.size)));
  const headings = sizes.map(([, [c]]) => h("th", {scope: "col"}, format.dimSizes(c.size)));
  const head = h("thead", {}, h("tr", {}, corner, names), h("tr", {}, headings));
  const attributes = {class: "map", "aria-label": "Who wins where", onkeydown};
  return scroller("Who wins where", h("table", attributes, head, h("tbody", {}, models.map(row))));
}

function cell(c, results, {winners, compared, measure, selected, hidden}) {
  const ranking = winners.get(c) ?? [];
  const [best, second] = ranking;
  const {text} = MEASURES[measure];
  const lead = second && (second[measure] === best[measure] ? 1 : second[measure] / best[measure]);
  const attributes = {
    href: cellHref(c),
    id: `case-${encodeURIComponent(c.text)}`,
    title: [c.text, ...ranking.map((result) => `${result.backend}: ${text(result[measure])}`)].join("\n"),
    tabindex: c === selected ? 0 : -1,
    "aria-current": c === selected && "true",
    style: second && `--colour: ${look(best.backend).colour}; --lead: ${Math.min(1, Math.log2(lead))}`,
  };
  const isHidden = results.every((result) => hidden.includes(result.backend));
  if (!best) return h("a", attributes, h("small", {}, isHidden ? "hidden" : "stale or not known"));
  const [gain, pair] = [speedup(best, measure), compared?.get(c)];
  return h(
    "a",
    attributes,
    second ? named(best.backend) : h("small", {}, `only ${best.backend}`),
    h("small", {}, text(best[measure]), gain && ` · ${format.ratio(gain)}`),
    compared && h("small", {}, pair ? change(pair, best, measure) : format.MISSING),
  );
}

/** The pair is another backend's where the winner was not measured on the second device. */
function change([a, b], best, measure) {
  return [a !== best && `${a.backend} `, h("b", {}, format.change(b[measure] / a[measure]))];
}

/** Scrolls a cell into view, clear of the row labels and of the answer, which both stay in place. */
export function reveal(link) {
  if (!link) return;
  const box = link.closest(".scroller");
  box.style.setProperty("--labels", `${link.closest("tr").cells[0].offsetWidth + 6}px`);
  document.documentElement.style.scrollPaddingBottom = `${box.nextElementSibling.offsetHeight + 8}px`;
  link.scrollIntoView({block: "nearest", inline: "nearest"});
}

/** The map is one stop for Tab. Up and down go to the nearest cell of the next row, so no gap cuts a cell off. */
function onkeydown(event) {
  const from = event.target;
  const linksIn = (row) => [...(row?.querySelectorAll("a") ?? [])];
  const row = from.closest("tr");
  const own = linksIn(row);
  const nearestIn = (other) =>
    d3.least(linksIn(other), (link) => Math.abs(link.parentElement.cellIndex - from.parentElement.cellIndex));
  const moves = {
    ArrowLeft: own[own.indexOf(from) - 1],
    ArrowRight: own[own.indexOf(from) + 1],
    ArrowUp: nearestIn(row.previousElementSibling),
    ArrowDown: nearestIn(row.nextElementSibling),
    Home: own[0],
    End: own.at(-1),
  };
  if (!(event.key in moves) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const to = moves[event.key] ?? from;
  from.tabIndex = -1;
  to.tabIndex = 0;
  to.focus({preventScroll: true});
  reveal(to);
}
