// The view lives in the address, after the #, so that links keep it and Back works.

import {h} from "dom";

const KEPT_ACROSS_OPS = ["device", "versus", "dtype", "mode", "by"];

let view, address;

export const current = () => view;

export function readAddress() {
  address = location.hash;
  view = new URLSearchParams(address.slice(1));
}

/** Puts what is shown into the view, so that a later change of one filter leaves the others as they are. */
export const pin = (key, value) => (value == null ? view.delete(key) : view.set(key, value));

/** Stores the view and the scroll position in this entry of the history, unless the browser has moved on. */
export function save() {
  if (address !== location.hash) return;
  history.replaceState({scrollY}, "", `#${view}`);
  address = location.hash;
}

/** The address of this view with some changes. A null removes its key, and a list repeats it. */
export function href(changes, from = view) {
  const changed = new URLSearchParams(from);
  for (const [key, values] of Object.entries(changes)) {
    changed.delete(key);
    for (const value of [values ?? []].flat()) changed.append(key, value);
  }
  return `#${changed}`;
}

export function opHref(name) {
  const kept = [...view].filter(([key]) => KEPT_ACROSS_OPS.includes(key));
  return href({op: name}, kept);
}

export function go(changes) {
  save();
  location.hash = href(changes);
}

/** Links to the sections of a page. `counts` has a number for some of them. */
export function tabs(names, chosen, counts = {}) {
  const link = (name) =>
    h(
      "a",
      {id: `tab-${name}`, href: href({tab: name}), "aria-current": name === chosen && "page"},
      name[0].toUpperCase() + name.slice(1),
      counts[name] > 0 && [" ", h("small", {}, counts[name])],
    );
  return h("nav", {class: "tabs", "aria-label": "Sections"}, names.map(link));
}
