// One op's page: its heading, its tabs and the choice of device.

import {DEVICES, stackOn, timings} from "data";
import {definition, heading} from "definition";
import {card, command, h, note} from "dom";
import {Filters} from "filters";
import {coverage, failing, failures} from "findings";
import {benchCommand} from "format";
import {performance} from "performance";
import {current, href, tabs} from "view";

const TABS = new Map(Object.entries({performance, failures, coverage, definition}));

export function opPage(op) {
  const filters = new Filters();
  const device = filters.device(d3.greatest(op.stacks, timings)?.device);
  if (!stackOn(op, device)) return [heading(op), filters.element, unmeasured(op, device), definition(op)];

  // Verdicts don't carry over between versions of torch or Triton, so the page never mixes them.
  const onDevice = op.stacks.filter((stack) => stack.device === device);
  const weight = (own) => d3.sum(own, timings);
  const [stack] = filters.one("software", "Software", onDevice, (stack) => stack.software, weight);
  const tab = TABS.has(current().get("tab")) ? current().get("tab") : "performance";
  const content = TABS.get(tab)(op, stack, filters);
  const counts = {failures: failing(stack.results).length};
  return [heading(op), tabs([...TABS.keys()], tab, counts), tab !== "definition" && filters.element, content];
}

function unmeasured(op, device) {
  const elsewhere = op.devices.map(({name}) => h("a", {href: href({device: name})}, name));
  return card(
    device ? `No record of ${op.name} on ${device}` : "Unmeasured",
    elsewhere.length > 0 && h("div", {class: "legend"}, "It has records on", elsewhere),
    note("Dispatch measures a call on first use. To measure ahead of that, run this on the device:"),
    command(benchCommand("fill", op, {device: DEVICES.get(device)?.kind})),
  );
}
