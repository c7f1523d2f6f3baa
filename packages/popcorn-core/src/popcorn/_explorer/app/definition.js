// An op's signature and maths, from its reference.

import {card, h, note, scroller, table} from "dom";
import {named} from "looks";

const blocksOf = (op) => op.text.split("\n\n").filter(Boolean);
const isFormula = (block) => block.startsWith(" ");

function formula(block) {
  const indent = d3.min(block.split("\n"), (line) => line.search(/\S|$/));
  return scroller("Formula", h("pre", {class: "formula"}, block.replace(new RegExp(`^ {${indent}}`, "gm"), "")));
}

/** A docstring's prose, in which backticks mark code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));

export function heading(op) {
  const parameters = op.parameters.map((p) => (p.default == null ? p.name : `${p.name}=${p.default}`));
  const maths = blocksOf(op).find(isFormula);
  return h(
    "header",
    {},
    h("div", {class: "signature"}, h("h1", {}, op.name), h("code", {}, `(${parameters.join(", ")})`)),
    h("p", {}, prose(op.summary)),
    maths && formula(maths),
  );
}

export function definition(op) {
  const columns = [
    {title: "Name", cell: (p) => h("code", {}, p.name)},
    {title: "Type", cell: (p) => h("code", {}, p.type)},
    {title: "Default", cell: (p) => h("code", {}, p.default)},
    {title: "Values", cell: (p) => p.notes},
  ];
  const blocks = blocksOf(op).filter((block, i) => i > 0 || !isFormula(block));
  return [
    blocks.length > 0 &&
      card(
        "Meaning",
        blocks.map((block) => (isFormula(block) ? formula(block) : h("p", {}, prose(block)))),
      ),
    card(
      "Parameters",
      table("Parameters", columns, op.parameters),
      op.rules.length > 0 && [
        h("h3", {}, "Rules"),
        h(
          "ul",
          {},
          op.rules.map((rule) => h("li", {}, prose(rule))),
        ),
      ],
    ),
    card(
      "Backends",
      h("div", {class: "legend"}, op.backends.map(named)),
      op.stock.length > 0 && note("stock is PyTorch's own function. Like the reference, it runs without a pass."),
    ),
    op.source &&
      card("Reference", note("Every backend is graded against this."), scroller("Reference", h("pre", {}, op.source))),
  ];
}
