// The view lives in the address, after the #, so that links keep it and Back works.

import {h, note} from "dom";

const KEPT_ACROSS_OPS = ["q", "device", "dtype", "mode", "by"];

export const current = () => new URLSearchParams(location.hash.slice(1));

/** The address of this view with some changes. A null removes its key, and a list repeats it. */
export function href(changes, view = current()) {
  for (const [key, values] of Object.entries(changes)) {
    view.delete(key);
    for (const value of [values ?? []].flat()) view.append(key, value);
  }
  return `#${view}`;
}

export const opHref = (name) =>
  href({op: name}, new URLSearchParams([...current()].filter(([key]) => KEPT_ACROSS_OPS.includes(key))));

export function go(changes) {
  location.hash = href(changes);
}

export function select(key, label, values, chosen, text = String) {
  const onchange = ({target}) => go({[key]: values[target.selectedIndex]});
  const options = values.map((value) => h("option", {selected: value === chosen}, text(value)));
  const id = `filter-${key}`;
  return h("div", {class: "filter"}, h("label", {for: id}, label), h("select", {id, onchange}, options));
}

/**
 * A chain of filters. Each offers the values that the ones before it leave, so no choice ends in an empty page.
 * Where the address names none of them, the value with the most weight is chosen.
 */
export class Filters {
  controls = [];
  #substitutions = [];

  one(key, label, rows, valueOf, weight = (group) => group.length) {
    const groups = d3.group(rows, valueOf);
    const asked = current().get(key);
    const chosen = groups.has(asked) ? asked : d3.greatest(groups.keys(), (value) => weight(groups.get(value)));
    if (groups.size) this.controls.push(select(key, label, d3.sort(groups.keys()), chosen));
    if (groups.size && asked != null && asked !== chosen) {
      this.#substitutions.push(`${label}: nothing here for ${asked}, so this is ${chosen}. `);
    }
    return groups.get(chosen) ?? [];
  }

  any(key, label, rows, valueOf) {
    const values = d3.sort(new Set(rows.map(valueOf)));
    const chosen = values.find((value) => value === current().get(key)) ?? null;
    this.controls.push(select(key, label, [null, ...values], chosen, (value) => value ?? "all"));
    return rows.filter((row) => chosen == null || valueOf(row) === chosen);
  }

  get element() {
    const substitutions = this.#substitutions.length > 0 && note(this.#substitutions);
    return h("div", {class: "filters", role: "group", "aria-label": "Filters"}, this.controls, substitutions);
  }
}
