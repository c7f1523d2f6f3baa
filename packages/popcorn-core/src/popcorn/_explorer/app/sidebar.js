// The list of ops, and its search box.

import {OPS} from "data";
import {h} from "dom";
import {count} from "format";
import {search} from "search";
import {current, opHref, pin, save} from "view";

const box = document.getElementById("search");
const links = document.getElementById("ops");

function recordsOf(op) {
  const device = current().get("device");
  return d3.sum(op.devices, ({name, records}) => (device == null || name === device ? records : 0));
}

export function drawSidebar() {
  pin("q", box.value || null);
  const found = box.value.trim()
    ? search(box.value)
    : d3.sort(
        OPS,
        (op) => !recordsOf(op),
        (op) => op.name,
      );
  const link = (op) =>
    h(
      "a",
      {
        id: `op-${op.position}`,
        href: opHref(op.name),
        title: op.summary,
        "aria-current": op.name === current().get("op") && "page",
      },
      h("span", {}, op.name),
      h("small", {}, recordsOf(op) ? recordsOf(op).toLocaleString("en") : "none"),
    );
  links.replaceChildren(...found.map(link));
  document.getElementById("home").href = opHref(null);
  document.getElementById("found").replaceChildren(h("span", {}, count(found.length, "op")), h("span", {}, "records"));
}

/** Scrolls the list to the open op. `scrollIntoView` would also move the place that Tab starts from. */
export function revealCurrent() {
  const link = links.querySelector("[aria-current]")?.getBoundingClientRect();
  const list = links.getBoundingClientRect();
  if (link && (link.top < list.top || link.bottom > list.bottom))
    links.scrollTop += link.top - list.top - list.height / 2;
}

export function listen() {
  box.value = current().get("q") ?? "";
  box.addEventListener("input", () => {
    drawSidebar();
    links.scrollTop = 0;
    save();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key === "Enter") links.firstElementChild?.click();
    if (event.key === "ArrowDown") move(event, links.firstElementChild);
  });
  links.addEventListener("keydown", (event) => {
    if (event.key === "ArrowDown") move(event, event.target.nextElementSibling);
    if (event.key === "ArrowUp") move(event, event.target.previousElementSibling ?? box);
  });
  // Safari does not focus a pressed link, and on a narrow screen the list would close before the click.
  links.addEventListener("mousedown", (event) => event.preventDefault());
  addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== box && !event.ctrlKey && !event.metaKey) move(event, box);
  });
}

function move(event, target) {
  event.preventDefault();
  target?.focus();
}
