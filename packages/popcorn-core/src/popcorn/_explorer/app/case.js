// The selected case: its winner in a line under the map, and every backend's figures in a table.

import {REFERENCE} from "data";
import {badge, card, command, h, note, table} from "dom";
import * as format from "format";
import {named} from "looks";
import {MEASURES} from "measures";
import {ranked, speedup} from "ranking";
import {reasonOf} from "states";

const resultsOn = (stack, c) => stack.results.filter((result) => result.case === c);

/** `visible` leaves out the hidden backends. */
export function answer(op, stacks, c, measure, visible) {
  const side = (stack) =>
    h(
      "div",
      {},
      stacks.length > 1 && h("small", {class: "device"}, stack.device),
      verdict(op, ranked(visible(resultsOn(stack, c)), measure), measure),
    );
  const onclick = () => document.querySelector(".case").scrollIntoView();
  return h(
    "div",
    {class: "answer"},
    h("p", {}, h("code", {}, format.dimsText([...c.model, ...c.size])), h("button", {onclick}, "All backends")),
    stacks.map(side),
  );
}

function verdict(op, ranking, measure) {
  const [best, second] = ranking;
  if (!best) return "No backend that is shown has a current timing.";
  const {text} = MEASURES[measure];
  const gain = speedup(best, measure);
  const stock = ranking.slice(2).find((result) => op.stock.includes(result.backend));
  const rivals = [second, stock].filter(Boolean).map((result) => `${result.backend} takes ${text(result[measure])}`);
  const facts = [
    best.share && `${format.percent(best.share)} of the limit`,
    measure === "device" && best.host > best.device && `the host needs ${format.duration(best.host)} to issue it`,
    ...rivals,
  ];
  return [
    h("b", {}, named(best.backend)),
    " ",
    h("b", {}, text(best[measure])),
    best.backend === REFERENCE
      ? ", the reference"
      : gain && [", ", h("b", {}, format.ratio(gain)), " the reference's speed"],
    !best.reference && ", and the reference is not timed",
    h("small", {}, facts.filter(Boolean).join("; ")),
  ];
}

export function caseCard(op, stack, c, measure) {
  const results = resultsOn(stack, c);
  const missing = stack.backends.filter((name) => !results.some((result) => result.backend === name));
  const unmeasured = missing.map((backend) => ({backend, state: "unmeasured", failures: []}));
  const rows = [...new Set([...ranked(results, measure), ...results, ...unmeasured])];
  const time = measure === "memory" ? "device" : measure;
  const figure = (title, cell) => ({title, cell, numeric: true});
  const measured = (key, title = MEASURES[key].title) => figure(title, (result) => MEASURES[key].text(result[key]));
  const columns = [
    {title: "Backend", cell: (result) => named(result.backend)},
    {title: "State", cell: (result) => badge(result.state)},
    measured(time),
    figure("Speed-up", (result) => format.ratio(speedup(result, time))),
    time !== "forward" && (c.grad || time !== "device") && measured("forward", "Forward"),
    time !== "backward" && c.grad && measured("backward", "Backward"),
    figure("Spread", (result) => format.duration(result.spread)),
    time !== "host" && measured("host", "Host"),
    measured("share", "Of limit"),
    measured("memory", "Memory"),
    figure("Error", (result) => format.percent(result.error)),
    figure("Date", (result) => result.date ?? format.MISSING),
  ];
  const explained = rows.filter(
    (result) => result.state !== "passed" && (result.date || op.stock.includes(result.backend)),
  );
  const content = card(
    [`Every backend on ${stack.device} `, h("code", {}, c.text)],
    note("Speed-up is over the reference, torch. Error is the worst one, as a share of what is allowed."),
    table(`The case on ${stack.device}`, columns.filter(Boolean), rows),
    explained.map((result) => note(h("b", {}, result.backend), ` ${result.state}: ${reasonOf(op, result)}`)),
    command(format.benchCommand("run", op, {device: stack.kind, case: c.text})),
  );
  return h("div", {class: "case"}, content);
}
