// The Performance tab: the map, the curves of the selected row, and everything about the selected case.

import {curves} from "curves";
import {REFERENCE, isRight, ranked} from "data";
import {badge, card, command, h, note, table} from "dom";
import * as format from "format";
import {named} from "looks";
import {modelOf, sizeOf, winnersMap} from "map";
import {MEASURES, RANKINGS} from "measures";
import {reasonOf} from "states";
import {current, go, select} from "view";

export function performance(op, stack, filters) {
  let timed = stack.results.filter((result) => result.cost && result.case.work && result.state !== "failed");
  if (!timed.length) {
    const fill = format.benchCommand("fill", op, {device: stack.kind});
    return card("Nothing is timed on this device", note("This measures what is missing:"), command(fill));
  }
  timed = filters.one("dtype", "Dtype", timed, (result) => result.case.dtype);
  timed = filters.one("mode", "Gradient mode", timed, (result) => result.case.mode);
  timed = filters.one("options", "Options", timed, (result) => result.case.options);
  const measures = RANKINGS.filter((key) => timed.some((result) => result[key] != null));
  const measure = measures.find((key) => key === current().get("by")) ?? "cost";
  filters.controls.push(select("by", "Compare by", measures, measure, (key) => MEASURES[key].title.toLowerCase()));

  const hidden = new Set(current().getAll("hide"));
  const visible = timed.filter((result) => !hidden.has(result.backend));
  const shown = visible.length ? visible : timed;
  const selected = selectedCase(shown);
  const row = shown.filter((result) => modelOf(result.case) === modelOf(selected));
  const perSecond = (name) => stack.limits && 1000 * stack.limits[name];
  return [
    card(
      "Who wins where",
      note(
        `The best backend by ${MEASURES[measure].title.toLowerCase()}, and its lead over the next. `,
        "Choose a cell for its curves and details. A blank one is not timed.",
      ),
      legend(op, timed, shown, measure),
      winnersMap(op, shown, measure, selected),
    ),
    h("h2", {class: "part"}, "Against size", selected.model.length > 0 && h("span", {}, ` at ${modelOf(selected)}`)),
    h(
      "div",
      {class: "charts"},
      curves(op, row, measure === "memory" ? "cost" : measure),
      curves(op, row, "bandwidth", perSecond("bytes")),
      curves(op, row, "flops", perSecond("flops")),
      curves(op, row, "memory"),
    ),
    caseCard(op, stack, selected, measure),
  ];
}

/** The case that the address names. By default it is the largest of those that most backends were timed on. */
function selectedCase(results) {
  const rows = d3.group(results, (result) => modelOf(result.case));
  const fullest = d3
    .sort(
      rows.values(),
      (row) => row.length,
      (row) => d3.max(row, (result) => result.case.work),
    )
    .at(-1);
  const row = rows.get(current().get("model")) ?? fullest;
  const timings = d3.rollup(
    row,
    (own) => own.filter(isRight).length,
    (result) => result.case,
  );
  const cases = [...timings.keys()];
  const asked = cases.find((c) => sizeOf(c) === current().get("size"));
  return (
    asked ??
    d3
      .sort(
        cases,
        (c) => timings.get(c),
        (c) => c.work,
      )
      .at(-1)
  );
}

/** A switch for each backend, which shows who would win without it. */
function legend(op, timed, shown, measure) {
  const rankings = d3.groups(shown, (result) => result.case).map(([, own]) => ranked(own, measure));
  const winners = rankings.filter((ranking) => ranking.length > 1).map(([best]) => best.backend);
  const backends = d3.sort(new Set(timed.map((result) => result.backend)));
  const off = backends.filter((name) => !shown.some((result) => result.backend === name));
  const button = (name, i) => {
    const isOn = !off.includes(name);
    const onclick = () => go({hide: isOn ? [...off, name] : off.filter((other) => other !== name)});
    const wins = format.count(winners.filter((winner) => winner === name).length, "win");
    const attributes = {id: `backend-${i}`, "aria-pressed": String(isOn), title: isOn ? "Hide" : "Show", onclick};
    return h("button", attributes, named(op, name), " ", h("small", {}, isOn ? wins : "hidden"));
  };
  return h("div", {class: "legend", role: "group", "aria-label": "Backends shown"}, backends.map(button));
}

function caseCard(op, stack, selected, measure) {
  const results = stack.results.filter((result) => result.case === selected);
  const missing = stack.backends.filter((name) => !results.some((result) => result.backend === name));
  const unmeasured = missing.map((backend) => ({backend, state: "unmeasured", failures: []}));
  const rows = [...new Set([...ranked(results, measure), ...results, ...unmeasured])];
  const reference = results.find((result) => result.backend === REFERENCE && isRight(result));
  const figure = (title, cell) => ({title, cell, numeric: true});
  const measured = (key, title) => figure(title, (result) => MEASURES[key].text(result[key]));
  const columns = [
    {title: "Backend", cell: (result) => named(op, result.backend)},
    {title: "State", cell: (result) => badge(result.state)},
    measured("cost", "Time"),
    figure("Speed-up", (result) => format.ratio(isRight(result) ? reference?.cost / result.cost : null)),
    measured("forward", "Forward"),
    selected.grad && measured("backward", "Backward"),
    figure("Spread", (result) => format.duration(result.spread)),
    measured("host", "Host"),
    measured("share", "Of limit"),
    measured("memory", "Memory"),
    figure("Error", (result) => format.percent(result.error)),
    figure("Date", (result) => result.date ?? format.MISSING),
  ];
  const reasons = rows.filter((result) => result.date && result.state !== "passed");
  return card(
    ["The case ", h("code", {}, selected.text)],
    note("Speed-up is over the reference, torch. Error is the worst one, as a share of what is allowed."),
    table("The selected case", columns.filter(Boolean), rows),
    reasons.map((result) => note(h("b", {}, result.backend), ` ${result.state}: ${reasonOf(result)}`)),
    command(format.benchCommand("run", op, {device: stack.kind, case: selected.text})),
  );
}
