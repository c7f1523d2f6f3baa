// The Failures and Coverage tabs.

import {chart, marginFor} from "chart";
import {REFERENCE} from "data";
import {badge, card, command, disclosure, h, list, note, table} from "dom";
import * as format from "format";
import {named} from "looks";
import {STATES, reasonOf} from "states";
import {href} from "view";

// These tabs start with every case, so their filters are apart from those of the Performance tab.
const FILTERS = [
  ["only-dtype", "Dtype", (result) => result.case.dtype],
  ["only-mode", "Gradient mode", (result) => result.case.mode],
  ["backend", "Backend", (result) => result.backend],
];
const NO_FILTERS = Object.fromEntries(FILTERS.map(([key]) => [key, null]));

const filtered = (results, filters) =>
  FILTERS.reduce((left, [key, label, valueOf]) => filters.any(key, label, left, valueOf), results);
const isUnknown = (result) => ["stale", "unmeasured"].includes(result.state);

export const failing = (results) => results.filter((result) => result.failures.length);

/** A result for each backend on each case that is in the grid or on its record. */
function everyResult(stack) {
  const own = d3.group(stack.results, (result) => result.backend);
  return [...new Set([...stack.backends, ...own.keys()])].flatMap((backend) => {
    const known = own.get(backend) ?? [];
    if (backend === REFERENCE) return failing(known); // it needs no evidence, so it has no gaps
    const cases = new Set(known.map((result) => result.case));
    const missing = [...stack.grid].filter(([c]) => !cases.has(c));
    return [...known, ...missing.map(([c, tier]) => ({backend, case: c, state: "unmeasured", failures: [], tier}))];
  });
}

/** How many of the grid's cases no backend has been graded on, though one may take them. */
export function ungraded(stack) {
  const isOpen = (own) => own.some(isUnknown) && own.every((r) => isUnknown(r) || r.state === "unsupported");
  return d3.groups(everyResult(stack), (r) => r.case).filter(([c, own]) => stack.grid.has(c) && isOpen(own)).length;
}

export function failures(op, stack, filters) {
  const results = filtered(everyResult(stack), filters);
  const failed = d3.sort(failing(results), (result) => result.state);
  const [unknown, hidden] = [results.filter(isUnknown).length, failing(stack.results).length - failed.length];
  const elsewhere = (other) => {
    const [{device, software}, count] = [other, failing(other.results).length];
    const link = h("a", {href: href({device, software, ...NO_FILTERS})}, `${device}, ${software}`);
    return other !== stack && count > 0 && note(`${format.count(count, "failing case")} on `, link, ".");
  };
  const caveats = [
    hidden > 0 &&
      note(`The filters hide ${format.count(hidden, "failing case")}. `, h("a", {href: href(NO_FILTERS)}, "Show all")),
    unknown > 0 && note(`Not known: ${format.count(unknown, "stale or unmeasured result")}. See Coverage.`),
    op.stacks.map(elsewhere),
  ];
  const item = (result) =>
    h(
      "li",
      {},
      h("div", {class: "subject"}, badge(result.state), named(result.backend), h("code", {}, result.case.text)),
      result.failures.map(({status, traits, reason}) =>
        h("p", {class: "reason"}, h("b", {}, [status, ...traits].join(", ")), " ", reason),
      ),
      command(format.benchCommand("run", op, {backend: result.backend, device: stack.kind, case: result.case.text})),
    );
  if (!failed.length) return card(hidden ? "No failure matches the filters" : "No failure on record", caveats);
  return card(
    format.count(failed.length, "failing case"),
    note(
      "Dispatch avoids a failed case and the sizes around it. A limited one is avoided only for calls with its trait.",
    ),
    caveats,
    list(failed, item),
  );
}

export function coverage(op, stack, filters) {
  const results = filtered(everyResult(stack), filters);
  if (!results.length) return card("Only the reference runs on this device");
  const backends = d3.groups(results, (result) => result.backend);
  return [
    card(
      "Cases by state",
      note(`No backend has been graded on ${ungraded(stack)} of the grid's ${stack.grid.size} cases.`),
      tally(backends),
    ),
    card(
      "Unmeasured and unsupported cases",
      note("By backend and reason. An unmeasured case may turn out to be one that the backend does not take."),
      backends.map(([backend, own]) => gaps(op, stack, backend, own)),
    ),
  ];
}

function tally(backends) {
  const count = (results, state) => results.filter((result) => result.state === state).length;
  const states = STATES.filter((state) => backends.some(([, own]) => count(own, state)));
  const bars = backends.flatMap(([backend, own]) => states.map((state) => ({backend, state, n: count(own, state)})));
  const names = backends.map(([backend]) => backend);
  const title = (bar) => `${bar.backend}\n${bar.state}: ${format.count(bar.n, "case")}`;
  const options = (width) => ({
    height: 50 + 28 * backends.length,
    marginLeft: marginFor(names, width),
    marginBottom: 36,
    x: {label: "cases", labelAnchor: "center", labelArrow: false, ticks: width / 100},
    y: {domain: names, label: null, tickSize: 0, padding: 0.3},
    color: {domain: states, range: states.map((state) => `var(--${state})`)},
    marks: [
      Plot.barX(
        bars.filter((bar) => bar.n),
        {x: "n", y: "backend", fill: "state", title, tip: true},
      ),
    ],
  });
  const columns = [
    {title: "Backend", cell: ([backend]) => named(backend)},
    ...states.map((state) => ({title: state, numeric: true, cell: ([, own]) => count(own, state)})),
  ];
  const asTable = () => table("Cases by state", columns, backends);
  return [h("div", {class: "legend"}, states.map(badge)), chart("Cases by state", options, asTable)];
}

function gaps(op, stack, backend, results) {
  const open = results.filter((result) => result.state !== "passed" && !result.failures.length);
  // A declared limit ends with the values that broke it, which differ from case to case.
  const groups = d3.flatGroup(
    open,
    (result) => result.state,
    (result) => reasonOf(op, result).split(", got ")[0],
  );
  const columns = [
    {title: "Case", cell: (result) => h("code", {}, result.case.text)},
    {title: "Reason", cell: (result) => reasonOf(op, result)},
  ];
  const group = ([state, reason, own]) =>
    disclosure(
      `${op.name} ${backend} ${reason}`,
      [badge(state), ` ${reason} `, h("small", {}, format.count(own.length, "case"))],
      () => table(reason, columns, own),
    );
  const fill = format.benchCommand("fill", op, {backend, device: stack.kind});
  return (
    open.length > 0 &&
    h(
      "div",
      {class: "gaps"},
      h("h3", {}, named(backend)),
      d3
        .sort(
          groups,
          ([state]) => -STATES.indexOf(state),
          ([, reason]) => reason,
        )
        .map(group),
      open.some((result) => result.state !== "unsupported") && command(fill),
    )
  );
}
