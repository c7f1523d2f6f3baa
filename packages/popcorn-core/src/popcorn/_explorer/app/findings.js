// The Failures and Coverage tabs.

import {chart, marginFor} from "chart";
import {REFERENCE} from "data";
import {badge, card, command, disclosure, h, list, note, table} from "dom";
import * as format from "format";
import {named} from "looks";
import {STATES, reasonOf} from "states";

/** A result for each backend on each case that is in the grid or on its record, as the filters leave them. */
function everyResult(stack, filters) {
  const own = d3.group(stack.results, (result) => result.backend);
  const backends = new Set([...stack.backends, ...own.keys()]);
  let results = [...backends].flatMap((backend) => {
    const known = own.get(backend) ?? [];
    // The reference needs no evidence, so it has no gaps.
    if (backend === REFERENCE) return known.filter((result) => result.failures.length);
    const missing = [
      ...d3.difference(
        stack.grid.keys(),
        known.map((result) => result.case),
      ),
    ];
    const unmeasured = (c) => ({backend, case: c, state: "unmeasured", failures: [], tier: stack.grid.get(c)});
    return [...known, ...missing.map(unmeasured)];
  });
  results = filters.any("dtype", "Dtype", results, (result) => result.case.dtype);
  results = filters.any("mode", "Gradient mode", results, (result) => result.case.mode);
  return filters.any("backend", "Backend", results, (result) => result.backend);
}

export function failures(op, stack, filters) {
  const results = everyResult(stack, filters);
  const failed = d3.sort(
    results.filter((result) => result.failures.length),
    (result) => result.state,
  );
  const unknown = results.filter((result) => ["stale", "unmeasured"].includes(result.state)).length;
  const caveat = unknown > 0 && note(`Not known: ${format.count(unknown, "stale or unmeasured case")}. See Coverage.`);
  const item = (result) =>
    h(
      "li",
      {},
      h("div", {class: "subject"}, badge(result.state), named(op, result.backend), h("code", {}, result.case.text)),
      result.failures.map(({status, traits, reason}) =>
        h("p", {class: "reason"}, h("b", {}, [status, ...traits].join(", ")), " ", reason),
      ),
      command(format.benchCommand("run", op, {backend: result.backend, device: stack.kind, case: result.case.text})),
    );
  if (!failed.length) return card("No failure on record", caveat);
  return card(
    format.count(failed.length, "failing case"),
    note(
      "Dispatch avoids a failed case and the sizes around it. A limited one is avoided only for calls with its trait.",
    ),
    caveat,
    list(failed, item),
  );
}

export function coverage(op, stack, filters) {
  const results = everyResult(stack, filters);
  if (!results.length) return card("Only the reference runs on this device");
  const backends = d3.groups(results, (result) => result.backend);
  return [
    card("Cases by state", tally(op, backends)),
    card(
      "Unmeasured and unsupported cases",
      note("By backend and reason. An unmeasured case may turn out to be one that the backend does not take."),
      backends.map(([backend, own]) => gaps(op, stack, backend, own)),
    ),
  ];
}

function tally(op, backends) {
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
    {title: "Backend", cell: ([backend]) => named(op, backend)},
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
    (result) => reasonOf(result).split(", got ")[0],
  );
  const columns = [
    {title: "Case", cell: (result) => h("code", {}, result.case.text)},
    {title: "Reason", cell: reasonOf},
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
      h("h3", {}, named(op, backend)),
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
