// The page's building blocks. Strings only ever become text nodes and attribute values, never markup.

const PAGE_ROWS = 50;
const opened = new Set();
let lastCopied;

/** An element. Attributes named on… are listeners. Null and false are left out, as attributes and as children. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const note = (...children) => h("p", {class: "note"}, children);

export const card = (title, ...children) => h("section", {class: "card"}, h("h2", {}, title), children);

export const badge = (state) => h("span", {class: "badge", style: `--state: var(--${state})`}, state);

/** Wide content scrolls by itself, also from the keyboard, so that the page never does. */
export const scroller = (label, content) =>
  h("div", {class: "scroller", role: "group", "aria-label": label, tabindex: 0}, content);

/** A column is {title, cell: row => content, numeric, order}. The first one names its row. Long tables grow on request. */
export function table(label, columns, rows, most = PAGE_ROWS) {
  const kind = (column) => (column.numeric ? "numeric" : null);
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map((c, i) => h(i ? "td" : "th", {class: kind(c), scope: i ? null : "row"}, c.cell(row))),
    );
  const head = h(
    "tr",
    {},
    columns.map((column) => h("th", {class: kind(column), scope: "col", "aria-sort": column.order}, column.title)),
  );
  const body = h("tbody", {}, rows.slice(0, most).map(line));
  const shown = scroller(label, h("table", {"aria-label": label}, h("thead", {}, head), body));
  return [shown, rows.length > most && rest(rows, line, body, shown)];
}

export function list(rows, item) {
  const items = h("ul", {class: "findings", tabindex: -1}, rows.slice(0, PAGE_ROWS).map(item));
  return [items, rows.length > PAGE_ROWS && rest(rows, item, items, items)];
}

function rest(rows, draw, parent, focus) {
  const onclick = (event) => {
    for (const row of rows.slice(PAGE_ROWS)) parent.append(draw(row));
    event.target.remove();
    focus.focus({preventScroll: true});
  };
  return h("button", {class: "more", onclick}, `Show all ${rows.length}`);
}

/** Its content is built when it is first opened, and it stays open when the view is drawn again. */
export function disclosure(key, summary, content) {
  const details = h("details", {open: opened.has(key)}, h("summary", {}, summary));
  const fill = () => details.open && details.children.length === 1 && details.append(h("div", {}, content()));
  details.addEventListener("toggle", () => {
    opened[details.open ? "add" : "delete"](key);
    fill();
  });
  fill();
  return details;
}

export function command(text) {
  const code = h("code", {}, text);
  const onclick = async ({target}) => {
    getSelection().selectAllChildren(code);
    let outcome = "Copied";
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      outcome = "Selected";
    }
    if (lastCopied) lastCopied.textContent = "Copy";
    lastCopied = target;
    target.textContent = outcome;
  };
  return h("div", {class: "command"}, code, h("button", {onclick, "aria-live": "polite"}, "Copy"));
}
