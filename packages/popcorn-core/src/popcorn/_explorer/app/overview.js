// The first page: each backend's speed-up over the reference, for every op on one device.

import {chart, marginFor} from "chart";
import {OPS, REFERENCE} from "data";
import {card, command, h, note, table} from "dom";
import * as format from "format";
import {family, look, named} from "looks";
import {Filters, href, opHref} from "view";

const TICKS = [0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000, 10000];

export function overview() {
  const all = OPS.flatMap((op) => op.standings);
  const filters = new Filters();
  const rows = filters.one(
    "device",
    "Device",
    all,
    (row) => row.device,
    (own) => d3.sum(own, (row) => row.passed),
  );
  const records = d3.sum(OPS, (op) => op.records);
  const header = h(
    "header",
    {},
    h("h1", {}, "Which kernel wins where"),
    h(
      "p",
      {},
      `${format.count(OPS.length, "op")}, of which ${OPS.filter((op) => op.records).length} have records. `,
      `${format.count(records, "record")} in all. Choose an op to see its sizes, failures and gaps.`,
    ),
  );
  const timed = rows.filter((row) => row.speedup && row.backend !== REFERENCE);
  const empty = () =>
    card(
      "No current timings to compare",
      note("This measures for five minutes:"),
      command("popcorn bench fill --budget 300"),
    );
  return [header, filters.element, timed.length ? speedups(timed, rows) : empty()];
}

const addressOf = (row) => href({device: row.device}, new URLSearchParams(opHref(row.op).slice(1)));

function speedups(timed, rows) {
  const best = d3.groups(timed, (row) => row.op).map(([, own]) => d3.greatest(own, (row) => row.speedup));
  const names = d3.sort(best, (row) => -row.speedup).map((row) => row.op);
  const families = d3.groups(
    d3.sort(timed, (row) => row.backend),
    (row) => family(row.backend),
  );
  const allOps = {backends: [], recorded: families.map(([name]) => name)};
  const at = {x: "speedup", y: "op"};
  const title = (row) =>
    `${row.op}: ${row.backend}\n${format.ratio(row.speedup)} the reference's speed\n` +
    `${format.count(row.fastest, "win")}, ${row.passed} passed, ${row.failed} failed`;
  const dots = ([name, own]) => {
    const {colour, symbol} = look(allOps, name);
    return Plot.dot(own, {...at, symbol, r: 5, fill: colour, stroke: "var(--card)", strokeWidth: 1, href: addressOf});
  };
  const options = (width) => {
    const isWide = width > 600;
    const marked = ticks(timed, isWide);
    const labels = {...at, text: (row) => `${row.backend}  ${format.ratio(row.speedup)}`, textAnchor: "start", dx: 11};
    const opLabels = {y: "op", text: "op", frameAnchor: "left", textAnchor: "end", dx: -8, fill: "var(--accent)"};
    return {
      height: 44 + 30 * names.length,
      marginTop: 28,
      marginLeft: marginFor(names, width),
      marginRight: isWide ? 130 : 12,
      x: {type: "log", inset: 14},
      y: {domain: names, axis: null, grid: true},
      marks: [
        // With `tickFormat`, a log scale would leave some of the ticks unlabelled.
        Plot.axisX({anchor: "top", ticks: marked, text: (n) => `${n}×`, label: null, tickSize: 0}),
        Plot.gridX({ticks: marked}),
        Plot.ruleX([1], {stroke: "var(--muted)", strokeDasharray: "3 3"}),
        Plot.text(best, {...opLabels, href: addressOf}),
        families.map(dots),
        isWide ? Plot.text(best, {...labels, stroke: "var(--card)", fill: "currentColor", strokeWidth: 5}) : null,
        Plot.tip(timed, Plot.pointer({...at, title})),
      ],
    };
  };
  return card(
    "Speed-up over the reference",
    note(
      "Geometric means over the cases that each backend and the reference were both timed on. ",
      "Backends take different cases, so open an op to compare them like for like.",
    ),
    h(
      "div",
      {class: "legend"},
      families.map(([name]) => named(allOps, name)),
    ),
    chart("Speed-up over the reference", options, () => standings(rows)),
  );
}

function ticks(rows, isWide) {
  const [least, most] = d3.extent([1, ...rows.map((row) => row.speedup)]);
  return TICKS.filter((tick) => tick >= least && tick <= most && (isWide || Number.isInteger(Math.log10(tick))));
}

function standings(rows) {
  const counted = (title, key) => ({title, numeric: true, cell: (row) => row[key]});
  const columns = [
    {title: "Op", cell: (row) => h("a", {href: addressOf(row)}, row.op)},
    {title: "Backend", cell: (row) => row.backend},
    {title: "Speed-up", numeric: true, cell: (row) => format.ratio(row.speedup)},
    counted("Wins", "fastest"),
    counted("Passed", "passed"),
    counted("Failed", "failed"),
    counted("Unsupported", "unsupported"),
  ];
  return table("Speed-up over the reference", columns, rows);
}
