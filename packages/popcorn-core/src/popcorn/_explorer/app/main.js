// Draws the view that the address names, and again whenever it changes.

import {OPS, load} from "data";
import {card, h, note} from "dom";
import {reveal} from "map";
import {opPage} from "op";
import {overview} from "overview";
import {drawSidebar, listen, revealCurrent} from "sidebar";
import {current, readAddress, save} from "view";

const main = document.querySelector("main");
let shown; // the op, which is null for the overview, and the cell

const cellInView = () => current().has("size") && `${current().get("model")} ${current().get("size")}`;
const scrollers = () => [...main.querySelectorAll(".scroller")];

function unknown(name) {
  return card(`This page has no op named ${name}`, note("For an op of your own, run popcorn explore with --import."));
}

async function draw() {
  const [address, savedY] = [location.hash, history.state?.scrollY];
  main.ariaBusy = true;
  readAddress();
  const [name, askedCell] = [current().get("op"), cellInView()];
  const op = OPS.find((other) => other.name === name);
  await Promise.all(OPS.filter((other) => name == null || other === op).map(load));
  if (address !== location.hash) return; // a later view has overtaken this one

  const isSamePage = name === shown?.name;
  const [focused, y] = [document.activeElement.id, savedY ?? (isSamePage ? scrollY : 0)];
  const offsets = new Map(isSamePage ? scrollers().map((box) => [box.ariaLabel, box.scrollLeft]) : []);
  main.replaceChildren(h("div", {}, name == null ? overview() : op ? opPage(op) : unknown(name)));
  drawSidebar();
  document.title = `${name == null ? "" : `${name} · `}Popcorn Kernel Explorer`;

  if (isSamePage) document.getElementById(focused)?.focus({preventScroll: true});
  else if (shown) main.focus({preventScroll: true});
  if (!isSamePage) revealCurrent();
  for (const box of scrollers()) box.scrollLeft = offsets.get(box.ariaLabel) ?? 0;
  scrollTo(0, y);
  reveal(main.querySelector(".map [aria-current]"));
  // The page itself moves only for a cell that was just chosen, or that it was opened at.
  const isNewCell = askedCell && (!shown || (savedY == null && askedCell !== shown.cell));
  if (!isNewCell) scrollTo(0, y);

  shown = {name, cell: cellInView()};
  save();
  main.ariaBusy = false;
}

history.scrollRestoration = "manual"; // the browser would restore it before the view is drawn
for (const event of ["scrollend", "click"]) addEventListener(event, () => main.ariaBusy === "true" || save());
document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", draw);
readAddress();
listen();
await draw();
