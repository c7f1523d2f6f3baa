// The first page's chart: each backend's speed-up over the reference, for every op on one device.

import {chart, marginFor} from "chart";
import {REFERENCE, stackOn} from "data";
import {card, command, h, note, table} from "dom";
import * as format from "format";
import {family, look, named} from "looks";
import {geometricMean, rankings, speedup} from "ranking";
import {opHref} from "view";

const TITLE = "Speed-up over the reference";
const TICKS = [0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000, 10000];

export function speedups(ops, device) {
  const rows = ops.flatMap((op) => standings(op, stackOn(op, device)));
  if (!rows.length) {
    const fill = command("popcorn bench fill --budget 300");
    return card("No current timings to compare", note("This measures for five minutes:"), fill);
  }
  const families = d3.sort(new Set(rows.map((row) => family(row.backend))));
  const columns = [
    {title: "Op", cell: (row) => h("a", {href: opHref(row.op)}, row.op)},
    {title: "Backend", cell: (row) => named(row.backend)},
    {title: "Speed-up", numeric: true, cell: (row) => format.ratio(row.speedup)},
    {title: "Wins", numeric: true, cell: (row) => row.wins},
    {title: "Timed", numeric: true, cell: (row) => row.timed},
  ];
  return card(
    TITLE,
    note(
      "Geometric means, by device time, over the cases that each backend and the reference were both timed on. ",
      "Backends take different cases, so open an op to compare them like for like.",
    ),
    h("div", {class: "legend"}, families.map(named)),
    chart(
      TITLE,
      (width) => plot(rows, width),
      () => table(TITLE, columns, rows),
    ),
  );
}

function standings(op, stack) {
  const byCase = [...rankings(stack.results, "device").values()];
  const rows = d3
    .groups(byCase.flat(), (result) => result.backend)
    .map(([backend, own]) => ({
      op: op.name,
      backend,
      speedup: geometricMean(own.map((result) => speedup(result))),
      wins: byCase.filter(([best, second]) => second && best.backend === backend).length,
      timed: own.length,
    }));
  return rows.filter((row) => row.speedup && row.backend !== REFERENCE);
}

function plot(rows, width) {
  const isWide = width > 600;
  const best = d3.groups(rows, (row) => row.op).map(([, own]) => d3.greatest(own, (row) => row.speedup));
  const names = d3.sort(best, (row) => -row.speedup).map((row) => row.op);
  const [least, most] = d3.extent([1, ...rows.map((row) => row.speedup)]);
  const ticks = TICKS.filter((tick) => tick >= least && tick <= most && (isWide || Number.isInteger(Math.log10(tick))));
  const [at, href] = [{x: "speedup", y: "op"}, (row) => opHref(row.op)];
  const dots = ([backend, own]) => {
    const {colour, symbol} = look(backend);
    return Plot.dot(own, {...at, symbol, r: 5, fill: colour, stroke: "var(--card)", strokeWidth: 1, href});
  };
  const title = (row) =>
    `${row.op}: ${row.backend}\n${format.ratio(row.speedup)} the reference's speed\n` +
    `${format.count(row.wins, "win")} in ${format.count(row.timed, "case")}`;
  const labels = {...at, text: (row) => `${row.backend}  ${format.ratio(row.speedup)}`, textAnchor: "start", dx: 11};
  return {
    height: 44 + 30 * names.length,
    marginTop: 28,
    marginLeft: marginFor(names, width),
    marginRight: isWide ? 130 : 12,
    x: {type: "log", inset: 14},
    y: {domain: names, axis: null, grid: true},
    marks: [
      // With `tickFormat`, a log scale would leave some of the ticks unlabelled.
      Plot.axisX({anchor: "top", ticks, text: (n) => `${n}×`, label: null, tickSize: 0}),
      Plot.gridX({ticks}),
      Plot.ruleX([1], {stroke: "var(--muted)", strokeDasharray: "3 3"}),
      Plot.text(best, {
        y: "op",
        text: "op",
        frameAnchor: "left",
        textAnchor: "end",
        dx: -8,
        fill: "var(--accent)",
        href,
      }),
      d3.groups(rows, (row) => row.backend).map(dots),
      isWide ? Plot.text(best, {...labels, stroke: "var(--card)", fill: "currentColor", strokeWidth: 5}) : null,
      Plot.tip(rows, Plot.pointer({...at, title})),
    ],
  };
}
