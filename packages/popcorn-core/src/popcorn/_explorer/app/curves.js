// A measure against size, with a line for each backend.

import {chart} from "chart";
import {decodes} from "data";
import {card, note, table} from "dom";
import * as format from "format";
import {look} from "looks";
import {MEASURES} from "measures";
import {isRight} from "ranking";

const LIMIT = {stroke: "var(--muted)", strokeDasharray: "3 3"};
const LIMIT_LABEL = {fill: "var(--muted)", textAnchor: "start", frameAnchor: "left", dx: 4, dy: -7};

/** `results` are timed, and differ only in backend and size. `limit` is the most that the device allows. */
export function curves(results, measure, limit) {
  const {title, about} = MEASURES[measure];
  const known = results.filter((result) => result[measure] != null);
  const points = d3.sort(
    known,
    (point) => !decodes(point.case),
    (point) => point.case.work,
  );
  if (!points.length) return null;
  const cases = [...new Set(points.map((point) => point.case))];
  const options = (width) => plot(points, cases, measure, limit, width);
  return card(
    title,
    note(about),
    chart(`${title} against size`, options, () => numbers(points, cases, measure)),
  );
}

function plot(points, cases, measure, limit, width) {
  const {x, scale, axis, marginBottom} = sizeAxis(cases, width);
  const y = (point) => point[measure];
  const drawn = points.filter((point) => y(point) > 0 || !isLogarithmic(measure));
  const {ticks, ...values} = valueAxis(drawn.map(y), measure);
  const lines = d3
    .groups(drawn, (point) => point.backend)
    .flatMap(([backend, own]) => {
      const {colour, symbol, dash} = look(backend);
      const [stale, fresh] = [own.filter((point) => !isRight(point)), own.filter(isRight)];
      const line = {stroke: colour, strokeWidth: 1.75, strokeDasharray: dash, opacity: fresh.length ? 1 : 0.4};
      return [
        Plot.line(own, {x, y, z: (point) => decodes(point.case), ...line}),
        Plot.dot(fresh, {x, y, symbol, r: 3.5, fill: colour}),
        Plot.dot(stale, {x, y, symbol, r: 3.5, stroke: colour, fill: "var(--card)"}),
      ];
    });
  // A limit far above every point would flatten the curves.
  const limits = d3.max(drawn, y) > (limit ?? Infinity) / 10 && [
    Plot.ruleY([limit], LIMIT),
    Plot.text([limit], {y: Plot.identity, text: () => `limit: ${MEASURES[measure].text(limit)}`, ...LIMIT_LABEL}),
  ];
  return {
    height: 215 + marginBottom,
    marginLeft: measure === "flops" ? 84 : 60,
    marginRight: 18,
    marginBottom,
    x: {...scale, inset: 10},
    y: {...values, insetBottom: 6},
    marks: [
      Plot.axisX({...axis, text: String, labelAnchor: "center", labelArrow: false, labelOffset: marginBottom - 4}),
      Plot.axisY({ticks, text: (value) => (value ? MEASURES[measure].text(value) : "0"), label: null, tickSize: 0}),
      Plot.gridY({ticks}),
      limits || null,
      lines,
      Plot.tip(drawn, Plot.pointer({x, y, title: tooltip, lineWidth: 40})),
    ],
  };
}

/** One dimension that changes gets a log axis. Several are set side by side, in order of work. */
function sizeAxis(cases, width) {
  const dims = cases[0].size;
  const changing = d3.range(dims.length).filter((i) => cases.some((c) => c.size[i][1] !== dims[i][1]));
  if (changing.length === 1 && cases.every((c) => c.size[changing[0]][1] > 0)) {
    const x = (point) => point.case.size[changing[0]][1];
    const sizes = d3.sort(cases.map((c) => x({case: c})));
    const gap = (sizes.at(-1) / sizes[0]) ** (52 / (width - 90));
    const ticks = sizes.reduce((kept, size) => (size < gap * (kept.at(-1) ?? 0) ? kept : [...kept, size]), []);
    return {x, marginBottom: 38, scale: {type: "log"}, axis: {ticks, label: dims[changing[0]][0]}};
  }
  const label = (c) => c.size.map(([, size]) => size).join("\n");
  const domain = cases.map(label);
  const ticks = domain.filter((_, i) => i % Math.max(1, Math.ceil((34 * domain.length) / (width - 90))) === 0);
  return {
    x: (point) => label(point.case),
    marginBottom: 28 + 11 * dims.length,
    scale: {type: "point", domain, padding: 0.1},
    axis: {ticks, label: format.dimNames(dims)},
  };
}

const isLogarithmic = (measure) => !["bandwidth", "flops"].includes(measure);

function valueAxis(values, measure) {
  if (!isLogarithmic(measure)) return {zero: true, ticks: 5};
  const [least, most] = values.length ? d3.extent(values) : [1, 1];
  const domain = [least / 1.2, most * 1.2];
  const [base, factors] = measure === "memory" ? [2, [1]] : [10, most / least < 200 ? [1, 2, 5] : [1]];
  const [from, to] = domain.map((end) => Math.log(end) / Math.log(base));
  const round = d3.cross(d3.range(Math.floor(from), to), factors, (power, factor) => factor * base ** power);
  const within = round.filter((tick) => tick >= domain[0] && tick <= domain[1]);
  const ticks = within.length > 1 ? within.filter((_, i) => i % Math.ceil(within.length / 8) === 0) : [least, most];
  return {type: "log", domain, ticks};
}

function tooltip(result) {
  const facts = Object.entries(MEASURES).filter(([key]) => result[key] != null);
  const name = result.state === "passed" ? result.backend : `${result.backend} (${result.state})`;
  const lines = facts.map(([key, {title, text}]) => `${title}: ${text(result[key])}`);
  return [name, format.dimsText(result.case.size), "", ...lines].join("\n");
}

function numbers(points, cases, measure) {
  const {title, text} = MEASURES[measure];
  const cell = (point) => `${text(point?.[measure])}${point && !isRight(point) ? ` (${point.state})` : ""}`;
  const columns = d3
    .groups(points, (point) => point.backend)
    .map(([backend, own]) => ({
      title: backend,
      numeric: true,
      cell: (c) => cell(own.find((point) => point.case === c)),
    }));
  return table(
    title,
    [{title: format.dimNames(cases[0].size), cell: (c) => format.dimSizes(c.size)}, ...columns],
    cases,
  );
}
