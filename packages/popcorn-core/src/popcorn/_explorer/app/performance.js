// The Performance tab: the map, the curves of the selected row, and the selected case.

import {answer, caseCard} from "case";
import {curves} from "curves";
import {stackOn} from "data";
import {sideBySide} from "devices";
import {card, command, h, note} from "dom";
import * as format from "format";
import {named} from "looks";
import {modelOf, sizeOf, winnersMap} from "map";
import {MEASURES, RANKINGS, WITH_HOST} from "measures";
import {isRight, pairs, rankings} from "ranking";
import {current, go, href, pin} from "view";

export function performance(op, stack, filters) {
  const second = filters.secondDevice(stack.device);
  const all = stack.results.filter((result) => result.device && result.case.work && result.state !== "failed");
  if (!all.length) {
    const fill = format.benchCommand("fill", op, {device: stack.kind});
    return card("Nothing is timed on this device", note("This measures what is missing:"), command(fill));
  }
  const other = second && (stackOn(op, second, stack) ?? {device: second, results: []});
  const onBoth = pairs(all, other?.results ?? [], "device");
  const weight = (own) => d3.sum(own, (result) => (onBoth.has(result.case) ? all.length : 1));
  let timed = filters.one("dtype", "Dtype", all, (result) => result.case.dtype, weight);
  timed = filters.one("mode", "Gradient mode", timed, (result) => result.case.mode, weight);
  timed = filters.one("options", "Options", timed, (result) => result.case.options, weight);
  // Two devices have two hosts, whose times say nothing about the devices.
  const measures = RANKINGS.filter((key) => timed.some((r) => r[key] != null) && !(other && WITH_HOST.includes(key)));
  const measure = filters.choose(
    "by",
    "Compare by",
    measures,
    "device",
    (key) => MEASURES[key]?.title?.toLowerCase() ?? key,
  );
  const selected = selectedCase(timed, onBoth, filters);

  const hidden = current().getAll("hide");
  const visible = (results) => results.filter((result) => !hidden.includes(result.backend));
  const winners = rankings(visible(timed), measure);
  const compared = other && pairs(visible(timed), other.results, measure);
  const row = visible(timed).filter((result) => modelOf(result.case) === modelOf(selected));
  const perSecond = (name) => stack.limits && 1000 * stack.limits[name];
  const stacks = [stack, other].filter(Boolean);
  return [
    card(
      "Who wins where",
      note(
        `The best backend by ${MEASURES[measure].title.toLowerCase()}`,
        measure === "memory" ? ". " : ", and its speed-up over the reference. ",
        other && `Below it is how that figure changes on ${other.device}. `,
        "A stronger tint is a clearer lead, and a blank cell is not timed. ",
        measure === "device" &&
          measures.includes("host") && [
            "Host time decides small calls: ",
            h("a", {href: href({by: "cost"})}, "rank as dispatch does"),
            ".",
          ],
      ),
      legend(timed, hidden, winners),
      winnersMap(timed, {winners, compared, measure, selected, hidden}),
      answer(op, stacks, selected, measure, visible),
    ),
    other && sideBySide(op, stacks, compared, onBoth, selected, measure),
    row.length > 0 && [
      h("h2", {class: "part"}, "Against size", selected.model.length > 0 && h("span", {}, ` at ${modelOf(selected)}`)),
      h(
        "div",
        {class: "charts"},
        curves(row, measure === "memory" ? "device" : measure),
        curves(row, "bandwidth", perSecond("bytes")),
        curves(row, "flops", perSecond("flops")),
        curves(row, "memory"),
      ),
    ],
    stacks.map((own) => own.backends && caseCard(op, own, selected, measure)),
  ];
}

/** The case that the address names, or else one in its row or column. By default, a large one with many timings. */
function selectedCase(results, onBoth, filters) {
  const [model, size] = ["model", "size"].map((key) => current().get(key));
  const timings = d3.rollup(
    results,
    (own) => own.filter(isRight).length,
    (result) => result.case,
  );
  const preferences = [
    (c) => modelOf(c) === model,
    (c) => sizeOf(c) === size,
    (c) => onBoth.has(c),
    (c) => timings.get(c),
    (c) => c.work,
  ];
  const chosen = d3.sort(timings.keys(), ...preferences).at(-1);
  const [asked, shown] = [
    [model, size],
    [modelOf(chosen), sizeOf(chosen)],
  ];
  const text = (parts) => parts.filter(Boolean).join(", ");
  if (asked.some((part, i) => part != null && part !== shown[i])) filters.replaced("Cell", text(asked), text(shown));
  pin("model", modelOf(chosen));
  pin("size", sizeOf(chosen));
  return chosen;
}

/** A switch for each backend, which shows who would win without it. */
function legend(timed, hidden, winners) {
  const button = (name, i) => {
    const isOn = !hidden.includes(name);
    const onclick = () => go({hide: isOn ? [...hidden, name] : hidden.filter((other) => other !== name)});
    const wins = [...winners.values()].filter(([best, second]) => second && best.backend === name).length;
    const attributes = {id: `backend-${i}`, "aria-pressed": String(isOn), title: isOn ? "Hide" : "Show", onclick};
    return h("button", attributes, named(name), " ", h("small", {}, isOn ? format.count(wins, "win") : "hidden"));
  };
  const backends = d3.sort(new Set(timed.map((result) => result.backend)));
  return h("div", {class: "legend", role: "group", "aria-label": "Backends shown"}, backends.map(button));
}
