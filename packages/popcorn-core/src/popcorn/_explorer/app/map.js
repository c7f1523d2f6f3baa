// Who wins where: a row for each model's dimensions, and a column for each size of call.

import {decodes, ranked} from "data";
import {h, scroller} from "dom";
import * as format from "format";
import {look, named} from "looks";
import {MEASURES} from "measures";
import {href} from "view";

const MOVES = {ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0]};

export const modelOf = (c) => format.dimsText(c.model);
export const sizeOf = (c) => format.dimsText(c.size);

/** `results` are timed, and their cases differ only in dimensions. */
export function winnersMap(op, results, measure, selected) {
  const byCase = d3.group(results, (result) => result.case);
  const cases = [...byCase.keys()];
  const bySizes = (a, b) => a.model.map(([, n], i) => n - b.model[i]?.[1]).find(Boolean) ?? 0;
  const models = d3.groups(cases.toSorted(bySizes), modelOf).map(([, own]) => own);
  const volume = (c) => c.size.reduce((product, [, n]) => product * n, 1);
  const sizes = d3.groups(
    d3.sort(cases, (c) => !decodes(c), volume),
    sizeOf,
  );
  // Models with other dimensions, such as a window, cannot share a heading.
  const isUniform = new Set(cases.map((c) => format.dimNames(c.model))).size === 1;

  const row = (own) => {
    const cells = sizes.map(([size]) => own.find((c) => sizeOf(c) === size));
    const heading = (isUniform ? format.dimSizes : format.dimsText)(own[0].model) || "all";
    return h(
      "tr",
      {class: own.includes(selected) && "selected"},
      h("th", {scope: "row"}, heading),
      cells.map((c) => h("td", {}, c && cell(op, c, ranked(byCase.get(c), measure), measure, c === selected))),
    );
  };
  const corner = h("th", {scope: "col", rowspan: 2}, isUniform ? format.dimNames(selected.model) : "model");
  const head = [
    h("tr", {}, corner, h("th", {scope: "colgroup", colspan: sizes.length}, format.dimNames(selected.size))),
    h(
      "tr",
      {},
      sizes.map(([, [c]]) => h("th", {scope: "col"}, format.dimSizes(c.size))),
    ),
  ];
  const attributes = {class: "map", "aria-label": "Who wins where", onkeydown};
  return scroller("Who wins where", h("table", attributes, h("thead", {}, head), h("tbody", {}, models.map(row))));
}

function cell(op, c, ranking, measure, isSelected) {
  const [best, second] = ranking;
  const {text} = MEASURES[measure];
  const lead = second && (second[measure] === best[measure] ? 1 : second[measure] / best[measure]);
  const attributes = {
    href: href({model: modelOf(c), size: sizeOf(c)}),
    id: `case-${encodeURIComponent(c.text)}`,
    title: [c.text, ...ranking.map((result) => `${result.backend}: ${text(result[measure])}`)].join("\n"),
    tabindex: isSelected ? 0 : -1,
    "aria-current": isSelected && "true",
    style: second && `--colour: ${look(op, best.backend).colour}; --lead: ${Math.min(1, Math.log2(lead))}`,
  };
  if (!best) return h("a", attributes, h("small", {}, "stale or not known"));
  if (!second) return h("a", attributes, h("small", {}, `only ${best.backend}`), h("small", {}, text(best[measure])));
  return h("a", attributes, named(op, best.backend), h("small", {}, `${text(best[measure])} · ${format.ratio(lead)}`));
}

/** The map is one stop for Tab. Arrows move within it, over any gaps. */
function onkeydown(event) {
  if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [down, right] = MOVES[event.key];
  const from = event.target.closest("td");
  const rows = from.closest("tbody").rows;
  for (let step = 1; ; step++) {
    const to = rows[from.parentElement.sectionRowIndex + step * down]?.cells[from.cellIndex + step * right];
    if (!to || to.firstElementChild) return to?.firstElementChild.focus();
  }
}
