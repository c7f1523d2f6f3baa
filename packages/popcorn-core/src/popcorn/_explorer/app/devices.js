// Two devices side by side, with one case and one backend in each row.

import {DEVICES} from "data";
import {card, command, h, note, table} from "dom";
import * as format from "format";
import {named} from "looks";
import {byDims, cellHref} from "map";
import {MEASURES} from "measures";
import {href} from "view";

const TITLE = "Side by side";

/** `compared` has the pairs that the filters leave, and `onBoth` all of the op's. */
export function sideBySide(op, [first, second], compared, onBoth, selected, measure) {
  if (!compared.size) return card(TITLE, nothingShared(op, second, onBoth, selected));
  const {title, text} = MEASURES[measure];
  const dims = (c) => format.dimsText([...c.model, ...c.size]);
  const link = (c) => h("a", {href: cellHref(c), "aria-current": c === selected && "true"}, dims(c));
  const columns = [
    {title: "Case", cell: ([a]) => link(a.case)},
    {title: first.device, numeric: true, cell: ([a]) => text(a[measure])},
    {title: second.device, numeric: true, cell: ([, b]) => text(b[measure])},
    {title: "Change", numeric: true, cell: ([a, b]) => format.change(b[measure] / a[measure])},
    {title: "Backend", cell: ([a]) => named(a.backend)},
  ];
  const rows = [...compared.values()].sort(([a], [b]) => byDims(a.case, b.case));
  return card(
    TITLE,
    note(
      `${title} of the best backend that was measured on both devices. `,
      second.software !== first.software && `${second.device} ran ${second.software}.`,
    ),
    table(TITLE, columns, rows),
  );
}

function nothingShared(op, second, onBoth, selected) {
  const viewOf = ({dtype, mode, options}) => href({dtype, mode, options, hide: null, model: null, size: null});
  const link = ([address, own]) =>
    h("a", {href: address}, `${own[0].dtype}, ${own[0].mode}, ${own[0].options} (${own.length})`);
  return [
    note(`None of these cases is timed on ${second.device} with the same backend. This times the chosen one there:`),
    command(format.benchCommand("run", op, {device: DEVICES.get(second.device).kind, case: selected.text})),
    onBoth.size > 0 &&
      h("div", {class: "legend"}, "Cases on both devices:", d3.groups(onBoth.keys(), viewOf).map(link)),
  ];
}
