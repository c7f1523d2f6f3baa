// The first page: how fast each op is on one device, and how much of it is unmeasured.

import {BACKENDS, DEVICES, ONLY_CORE, OPS, REFERENCE, stackOn} from "data";
import {card, command, h, note, table} from "dom";
import {Filters} from "filters";
import {failing, ungraded} from "findings";
import * as format from "format";
import {named} from "looks";
import {geometricMean, pairs, rankings, speedup} from "ranking";
import {speedups} from "speedups";
import {current, go, opHref, tabs} from "view";

export function overview() {
  const filters = new Filters();
  const device = filters.device();
  const tab = current().get("tab") === "backends" ? "backends" : "ops";
  const second = tab === "ops" && filters.secondDevice(device);
  const measured = OPS.filter((op) => stackOn(op, device));
  const unmeasured = OPS.filter((op) => !stackOn(op, device));
  const header = h(
    "header",
    {},
    h("h1", {}, "Which kernel wins where"),
    h("p", {}, `Ops with records${device ? ` on ${device}` : ""}: ${measured.length} of ${OPS.length}.`),
    note(
      ONLY_CORE ? "This page has only Popcorn's own backends and PyTorch's: " : "The backends on this page: ",
      `${BACKENDS.join(", ")}. Other libraries' kernels and records are left out until you install their packages, `,
      "which docs/backends.md lists.",
    ),
  );
  if (tab === "backends") return [header, tabs(["ops", "backends"], tab), filters.element, speedups(measured, device)];
  return [
    header,
    tabs(["ops", "backends"], tab),
    filters.element,
    measured.length > 0 && summaries(measured, device, second),
    unmeasured.length > 0 && commands(unmeasured, device),
  ];
}

const linkTo = (op) => h("a", {href: opHref(op.name)}, op.name);

function summary(op, device, second) {
  const stack = stackOn(op, device);
  const ranked = [...rankings(stack.results, "device").values()];
  const winners = ranked.map(([best]) => best);
  // The reference wins nothing where no kernel was timed against it.
  const contested = ranked.filter(([best, next]) => next || best.backend !== REFERENCE).map(([best]) => best);
  // Small calls are far from the limit whatever the kernel, as the launch takes most of their time.
  const sized = d3.sort(
    winners.filter((result) => result.floor),
    (result) => -result.floor,
  );
  const shared = [...pairs(stack.results, stackOn(op, second, stack)?.results ?? [], "device").values()];
  return {
    op,
    name: op.name,
    winner: d3.mode(contested, (result) => result.backend),
    speedup: geometricMean(contested.map((result) => speedup(result))),
    share: d3.median(sized.slice(0, Math.ceil(sized.length / 4)), (result) => result.share),
    timed: winners.length,
    unmeasured: ungraded(stack),
    cases: stack.grid.size,
    failures: failing(stack.results).length,
    change: geometricMean(shared.map(([a, b]) => b.device / a.device)),
    shared: shared.length,
  };
}

function summaries(ops, device, second) {
  const figure = (key, title, text = String) => ({key, title, numeric: true, cell: (row) => text(row[key])});
  const columns = [
    {key: "name", title: "Op", cell: (row) => linkTo(row.op)},
    second && figure("change", `Time on ${second}`, format.change),
    second && figure("shared", "Cases on both"),
    figure("share", "Of limit", format.percent),
    {...figure("unmeasured", "Unmeasured"), cell: (row) => [row.unmeasured, h("small", {}, ` of ${row.cases}`)]},
    figure("speedup", "Speed-up", format.ratio),
    figure("timed", "Timed"),
    figure("failures", "Failures"),
    {key: "winner", title: "Wins most", cell: (row) => (row.winner ? named(row.winner) : format.MISSING)},
  ].filter(Boolean);
  const rows = ops.map((op) => summary(op, device, second));
  return card(
    "Ops",
    note(
      "Every figure is by device time. Of limit: the winner's share of the data sheet's speed, as the median of the ",
      "largest quarter of the cases; a kernel that skips inputs can pass 100%. ",
      "Unmeasured: the grid's cases on which no backend has been graded. ",
      "Speed-up: the winner's over the reference, as a geometric mean. ",
      second && `Time on ${second}: the change for the same cases and backends, as a geometric mean.`,
    ),
    sortable("Ops", columns, rows),
  );
}

/** A column's heading sorts by its `key`, and a second press reverses the order. Rows with no value come last. */
function sortable(label, columns, rows) {
  const {key} = columns.find((column) => column.key === current().get("sort")) ?? columns[0];
  const order = current().get("order") === "descending" ? "descending" : "ascending";
  const sorted = rows.toSorted((a, b) => (a[key] == null) - (b[key] == null) || d3[order](a[key], b[key]));
  const withButton = (column) => {
    const isDescending = column.key === key ? order === "ascending" : column.numeric;
    const onclick = () => go({sort: column.key, order: isDescending ? "descending" : null});
    const title = h("button", {id: `sort-${column.key}`, onclick}, column.title);
    return {...column, title, order: column.key === key && order};
  };
  return table(label, columns.map(withButton), sorted, Infinity);
}

function commands(ops, device) {
  const fill = (op) => command(format.benchCommand("fill", op, {device: DEVICES.get(device)?.kind}));
  const columns = [
    {title: "Op", cell: linkTo},
    {title: "The command that measures it", cell: fill},
  ];
  return card(
    `${format.count(ops.length, "op")} with no records`,
    table("Ops with no records", columns, ops, Infinity),
  );
}
