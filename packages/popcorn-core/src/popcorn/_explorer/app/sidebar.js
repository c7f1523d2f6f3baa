// The list of ops, and its search box.

import {OPS} from "data";
import {h} from "dom";
import {count} from "format";
import {current, href, opHref} from "view";

const search = document.getElementById("search");
const links = document.getElementById("ops");
const plain = (text) => text.toLowerCase().replace(/[_-]/g, " ");

/** The ops that have every word in their name, description or backends. Those named so come first. */
function matches(query) {
  const words = plain(query).split(/\s+/).filter(Boolean);
  const hasAll = (text) => words.every((word) => plain(text).includes(word));
  const found = OPS.filter((op) => hasAll([op.name, op.summary, op.text, ...op.backends].join(" ")));
  const isExact = (op) => plain(op.name) === words.join(" ");
  return d3.sort(
    found,
    (op) => !isExact(op),
    (op) => !hasAll(op.name),
    (op) => !op.records,
    (op) => op.name,
  );
}

export function drawSidebar() {
  const query = current().get("q") ?? "";
  if (search.value !== query) search.value = query;
  const found = matches(query);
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
      h("small", {}, op.records ? op.records.toLocaleString("en") : "none"),
    );
  links.replaceChildren(...found.map(link));
  document.getElementById("home").href = opHref(null);
  document.getElementById("found").replaceChildren(h("span", {}, count(found.length, "op")), h("span", {}, "records"));
}

/** Scrolls the list to the open op. `scrollIntoView` would also move the place that Tab starts from. */
export function revealCurrent() {
  const link = links.querySelector("[aria-current]")?.getBoundingClientRect();
  const box = links.getBoundingClientRect();
  if (link && (link.top < box.top || link.bottom > box.bottom)) links.scrollTop += link.top - box.top - box.height / 2;
}

export function listen(redraw) {
  search.addEventListener("input", () => {
    history.replaceState(null, "", href({q: search.value || null}));
    redraw();
  });
  search.addEventListener("keydown", (event) => {
    if (event.key === "Enter") links.firstElementChild?.click();
    if (event.key === "ArrowDown") move(event, links.firstElementChild);
  });
  links.addEventListener("keydown", (event) => {
    if (event.key === "ArrowDown") move(event, event.target.nextElementSibling);
    if (event.key === "ArrowUp") move(event, event.target.previousElementSibling ?? search);
  });
  // Safari does not focus a pressed link, and on a narrow screen the list would close before the click.
  links.addEventListener("mousedown", (event) => event.preventDefault());
  addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search && !event.ctrlKey && !event.metaKey) move(event, search);
  });
}

function move(event, target) {
  event.preventDefault();
  target?.focus();
}
