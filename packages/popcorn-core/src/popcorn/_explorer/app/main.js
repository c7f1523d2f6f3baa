// Draws the view that the address names, and again whenever it changes.

import {OPS} from "data";
import {card, h, note} from "dom";
import {opPage} from "op";
import {overview} from "overview";
import {drawSidebar, listen, revealCurrent} from "sidebar";
import {current} from "view";

const main = document.querySelector("main");
let shown; // the name of the op, or null for the overview

async function content(name) {
  if (name == null) return overview();
  const op = OPS.find((other) => other.name === name);
  if (op) return opPage(op);
  return card(`This page has no op named ${name}`, note("For an op of your own, run popcorn explore with --import."));
}

async function draw() {
  const address = location.hash;
  const name = current().get("op");
  main.ariaBusy = true;
  const page = h("div", {}, await content(name));
  if (address !== location.hash) return; // a later view has overtaken this one

  const focused = document.activeElement.id;
  const mapScroll = main.querySelector(".map")?.parentElement.scrollLeft;
  main.replaceChildren(page);
  drawSidebar();
  document.title = `${name == null ? "" : `${name} · `}Popcorn Kernel Explorer`;
  if (name === shown) {
    main.querySelector(".map")?.parentElement.scrollTo(mapScroll ?? 0, 0);
    document.getElementById(focused)?.focus({preventScroll: true});
  } else if (shown !== undefined) {
    scrollTo(0, 0);
    main.focus({preventScroll: true});
  }
  if (name !== shown) revealCurrent();
  shown = name;
  main.ariaBusy = false;
}

document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", draw);
listen(draw);
await draw();
