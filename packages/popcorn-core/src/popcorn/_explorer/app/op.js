// One op's page: its heading, its tabs and the choice of device.

import {stacksOf} from "data";
import {definition, heading} from "definition";
import {card, command, h, note} from "dom";
import {coverage, failures} from "findings";
import {benchCommand} from "format";
import {performance} from "performance";
import {Filters, current, href} from "view";

const TABS = new Map(Object.entries({performance, failures, coverage, definition}));

export async function opPage(op) {
  const filters = new Filters();
  const stack = chooseStack(await stacksOf(op), filters);
  if (!stack) {
    const unmeasured = card(
      "Unmeasured",
      note("There is no record of this op yet. This makes them:"),
      command(benchCommand("fill", op)),
    );
    return [heading(op), unmeasured, definition(op)];
  }
  const tab = TABS.has(current().get("tab")) ? current().get("tab") : "performance";
  const failing = stack.results.filter((result) => result.failures.length).length;
  const link = (name) =>
    h(
      "a",
      {id: `tab-${name}`, href: href({tab: name}), "aria-current": name === tab && "page"},
      name[0].toUpperCase() + name.slice(1),
      name === "failures" && failing > 0 && [" ", h("small", {}, failing)],
    );
  const content = TABS.get(tab)(op, stack, filters);
  const tabs = h("nav", {class: "tabs", "aria-label": "Sections"}, [...TABS.keys()].map(link));
  return [heading(op), tabs, tab !== "definition" && filters.element, content];
}

/** Verdicts don't carry over between versions of torch or Triton, so the page never mixes them. */
function chooseStack(stacks, filters) {
  const timings = (own) => d3.sum(own, (stack) => d3.count(stack.results, (result) => result.cost));
  const onDevice = filters.one("device", "Device", stacks, (stack) => stack.device, timings);
  return filters.one("software", "Software", onDevice, (stack) => stack.software, timings)[0];
}
