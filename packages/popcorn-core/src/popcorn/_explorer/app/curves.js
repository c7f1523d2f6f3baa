// A measure against size, with a line for each backend.

import {chart} from "chart";
import {card, note, table} from "dom";
import * as format from "format";
import {look} from "looks";
import {MEASURES} from "measures";

const LIMIT = {stroke: "var(--muted)", strokeDasharray: "3 3"};
const LIMIT_LABEL = {fill: "var(--muted)", textAnchor: "start", frameAnchor: "left", dx: 4, dy: -7};

/** `results` are timed, and differ only in backend and size. `limit` is the most that the device allows. */
export function curves(op, results, measure, limit) {
  const {title, about} = MEASURES[measure];
  const points = d3.sort(results.filter((result) => result[measure] != null), (result) => result.case.work);
  if (!points.length) return null;
  const cases = [...new Set(points.map((point) => point.case))];
  const options = (width) => plot(op, points, cases, measure, limit, width);
  return card(title, note(about), chart(`${title} against size`, options, () => numbers(points, cases, measure)));
}

function plot(op, points, cases, measure, limit, width) {
  const {x, scale, marginBottom} = sizeAxis(cases, width);
  const y = (point) => point[measure];
  const drawn = points.filter((point) => y(point) > 0 || !isLogarithmic(measure));
  const lines = d3.groups(drawn, (point) => point.backend).flatMap(([backend, own]) => {
    const {colour, symbol, dash} = look(op, backend);
    const [stale, fresh] = [true, false].map((wanted) => own.filter((point) => (point.state === "stale") === wanted));
    return [
      Plot.line(own, {x, y, stroke: colour, strokeWidth: 1.75, strokeDasharray: dash, opacity: fresh.length ? 1 : 0.4}),
      Plot.dot(fresh, {x, y, symbol, r: 3.5, fill: colour}),
      Plot.dot(stale, {x, y, symbol, r: 3.5, stroke: colour, fill: "var(--card)"}),
    ];
  });
  const limits = limit && [
    Plot.ruleY([limit], LIMIT),
    Plot.text([limit], {y: Plot.identity, text: () => `limit: ${MEASURES[measure].text(limit)}`, ...LIMIT_LABEL}),
  ];
  return {
    height: 215 + marginBottom,
    marginLeft: measure === "flops" ? 84 : 60,
    marginRight: 18,
    marginBottom,
    x: {...scale, labelAnchor: "center", labelArrow: false, labelOffset: marginBottom - 4, inset: 10},
    y: {...valueAxis(drawn.map(y), measure), label: null, grid: true, tickSize: 0, insetBottom: 6},
    marks: [limits, lines, Plot.tip(drawn, Plot.pointer({x, y, title: tooltip, lineWidth: 40}))],
  };
}

/** One dimension that changes gets a log axis. Several are set side by side, in order of work. */
function sizeAxis(cases, width) {
  const dims = cases[0].size;
  const changing = d3.range(dims.length).filter((i) => cases.some((c) => c.size[i][1] !== dims[i][1]));
  if (changing.length === 1 && cases.every((c) => c.size[changing[0]][1] > 0)) {
    const x = (point) => point.case.size[changing[0]][1];
    const sizes = d3.sort(cases.map((c) => x({case: c})));
    const gap = (sizes.at(-1) / sizes[0]) ** (40 / (width - 90));
    const ticks = sizes.reduce((kept, size) => (size < gap * (kept.at(-1) ?? 0) ? kept : [...kept, size]), []);
    return {x, marginBottom: 38, scale: {type: "log", ticks, tickFormat: String, label: dims[changing[0]][0]}};
  }
  const label = (c) => c.size.map(([, size]) => size).join("\n");
  const domain = cases.map(label);
  const ticks = domain.filter((_, i) => i % Math.max(1, Math.ceil((34 * domain.length) / (width - 90))) === 0);
  const scale = {type: "point", domain, ticks, padding: 0.1, label: format.dimNames(dims)};
  return {x: (point) => label(point.case), marginBottom: 28 + 11 * dims.length, scale};
}

const isLogarithmic = (measure) => !["bandwidth", "flops"].includes(measure);

function valueAxis(values, measure) {
  const tickFormat = (value) => (value ? MEASURES[measure].text(value) : "0");
  if (!isLogarithmic(measure)) return {zero: true, ticks: 5, tickFormat};
  const [least, most] = values.length ? d3.extent(values) : [1, 1];
  const domain = [least / 1.2, most * 1.2];
  const [base, factors] = measure === "memory" ? [2, [1]] : [10, most / least < 100 ? [1, 2, 5] : [1]];
  const [from, to] = domain.map((end) => Math.log(end) / Math.log(base));
  const round = d3.cross(d3.range(Math.floor(from), to), factors, (power, factor) => factor * base ** power);
  const within = round.filter((tick) => tick >= domain[0] && tick <= domain[1]);
  const ticks = within.length > 1 ? within.filter((_, i) => i % Math.ceil(within.length / 7) === 0) : [least, most];
  return {type: "log", domain, ticks, tickFormat};
}

function tooltip(result) {
  const facts = Object.entries(MEASURES).filter(([key]) => result[key] != null);
  const name = result.state === "passed" ? result.backend : `${result.backend} (${result.state})`;
  const lines = facts.map(([key, {title, text}]) => `${title}: ${text(result[key])}`);
  return [name, format.dimsText(result.case.size), "", ...lines].join("\n");
}

function numbers(points, cases, measure) {
  const {title, text} = MEASURES[measure];
  const cell = (point) => `${text(point?.[measure])}${point?.state === "stale" ? " (stale)" : ""}`;
  const columns = d3.groups(points, (point) => point.backend).map(([backend, own]) => ({
    title: backend,
    numeric: true,
    cell: (c) => cell(own.find((point) => point.case === c)),
  }));
  return table(title, [{title: format.dimNames(cases[0].size), cell: (c) => format.dimSizes(c.size)}, ...columns], cases);
}
