// A backend has one colour on every chart. Colour never stands alone: there is always a symbol or a name too.

import {OPS} from "data";
import {h} from "dom";

const BUILT_IN = ["torch", "popcorn", "aten", "inductor", "flex", "chunked", "popcorn_cuda", "stock"];
const COLOURS = 14; // --series-0 and up in style.css
const SYMBOLS = ["Cross", "Circle", "Square", "Triangle", "Star", "Wye", "Diamond"].map((name) => d3[`symbol${name}`]);
const FORMS = [
  {tint: "white 0%"},
  {tint: "white 45%", dash: "6 3"},
  {tint: "var(--series-10) 55%", dash: "2 3"},
  {tint: "var(--series-6) 50%", dash: "8 3 2 3"},
];

export const family = (name) => name.split(":")[0];
const namesIn = (op) => d3.sort(new Set([...op.backends, ...op.recorded]));
const hash = (name) => [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 65521, 0);
const slots = new Map(BUILT_IN.map((name, slot) => [name, slot]));

/** A plugin's slot follows from its name, so it is the same on every page unless two plugins ask for one. */
function slotOf(name) {
  if (!slots.has(name)) {
    const spare = d3.range(BUILT_IN.length, COLOURS);
    const choices = spare.map((_, i) => spare[(hash(name) + i) % spare.length]);
    slots.set(name, choices.find((slot) => ![...slots.values()].includes(slot)) ?? choices[0]);
  }
  return slots.get(name);
}

d3.sort(OPS.flatMap(namesIn).map(family)).forEach(slotOf);

/**
 * The forms of one backend, such as a:chunk and a:recurrent, are tints of its colour with other dashes.
 * Within an op, no symbol is used twice while there is a spare one.
 */
function looksIn(op) {
  const forms = d3.groups(namesIn(op), family).flatMap(([, names]) => names.map((name, form) => ({name, form})));
  const looks = new Map();
  for (const {name, form} of d3.sort(forms, ({form}) => form)) {
    const slot = slotOf(family(name));
    const {tint, dash} = FORMS[form % FORMS.length];
    const usual = slot + form + 3 * Math.floor(slot / SYMBOLS.length);
    const choices = SYMBOLS.map((_, i) => SYMBOLS[(usual + i) % SYMBOLS.length]);
    const taken = [...looks.values()].map(({symbol}) => symbol);
    const symbol = choices.find((choice) => !taken.includes(choice)) ?? choices[0];
    looks.set(name, {colour: `color-mix(in oklab, var(--series-${slot}), ${tint})`, symbol, dash});
  }
  return looks;
}

export const look = (op, name) => (op.looks ??= looksIn(op)).get(name);

/** A backend's name beside its symbol. */
export function named(op, name) {
  const {colour, symbol} = look(op, name);
  const icon = d3.create("svg").attr("viewBox", "-8 -8 16 16").attr("aria-hidden", true);
  icon.append("path").attr("d", d3.symbol(symbol, 80)()).style("fill", colour);
  return h("span", {class: "backend"}, icon.node(), name);
}
