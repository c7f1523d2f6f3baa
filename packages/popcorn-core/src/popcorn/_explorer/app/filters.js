// The drop-down lists above a view. Where one cannot show what the address asks for, it says so.

import {DEVICES} from "data";
import {h, note} from "dom";
import {current, go, pin} from "view";

export class Filters {
  #controls = [];
  #changes = [];

  /** One of `values`: the one that the address names, or else `usual`. */
  choose(key, label, values, usual, text = String) {
    const asked = current().get(key);
    const chosen = values.includes(asked) ? asked : usual;
    if (asked != null && asked !== chosen) this.replaced(label, text(asked), text(chosen));
    pin(key, chosen);
    const [id, onchange] = [`filter-${key}`, ({target}) => go({[key]: values[target.selectedIndex]})];
    const options = values.map((value) => h("option", {selected: value === chosen}, text(value)));
    const select = h("select", {id, onchange}, options);
    this.#controls.push(h("div", {class: "filter"}, h("label", {for: id}, label), select));
    return chosen;
  }

  replaced(label, asked, chosen) {
    this.#changes.push(note(`${label}: nothing here for ${asked}, so this is ${chosen}.`));
  }

  /** The rows with one value, which by default is the one with most weight. */
  one(key, label, rows, valueOf, weight = (group) => group.length) {
    const groups = d3.group(rows, valueOf);
    const usual = d3.greatest(groups.keys(), (value) => weight(groups.get(value)));
    return groups.get(this.choose(key, label, d3.sort(groups.keys()), usual));
  }

  /** The rows with one value, or by default all of them. */
  any(key, label, rows, valueOf) {
    const values = [null, ...d3.sort(new Set(rows.map(valueOf)))];
    const chosen = this.choose(key, label, values, null, (value) => value ?? "all");
    return rows.filter((row) => chosen == null || valueOf(row) === chosen);
  }

  /** Any device on the page can be chosen, so the choice holds from one op to the next. */
  device(usual = d3.greatest(DEVICES.keys(), (name) => DEVICES.get(name).records)) {
    return DEVICES.size ? this.choose("device", "Device", [...DEVICES.keys()], usual) : null;
  }

  secondDevice(first) {
    const others = [...DEVICES.keys()].filter((name) => name !== first);
    const text = (name) => name ?? "none";
    return others.length ? this.choose("versus", "Second device", [null, ...others], null, text) : null;
  }

  get element() {
    return h("div", {class: "filters", role: "group", "aria-label": "Filters"}, this.#controls, this.#changes);
  }
}
