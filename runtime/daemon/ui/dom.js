// Building the page. A string only ever becomes a text node or an attribute's value, never markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs, so that a selection, the focus and the scroll position outlast an update. */
export function show(parent, ...children) {
  patchChildren(parent, html("div", {}, children));
}

function patchChildren(parent, wanted) {
  const [old, fresh] = [[...parent.childNodes], [...wanted.childNodes]];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, place) => (old[place] ? patch(old[place], node) : parent.append(node)));
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName || node instanceof Text) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, wanted);
}

/** A column is made by `words` or `figures`. With no rows, `whenEmpty` is said in its place. */
export function table(columns, rows, whenEmpty) {
  if (whenEmpty && rows.length === 0) return html("p", { class: "empty" }, whenEmpty);
  const head = columns.map(({ title, attributes }) => html("th", attributes, title));
  const line = (row) => html("tr", {}, columns.map(({ cell, attributes }) => html("td", attributes, cell(row))));
  return html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, rows.map(line)));
}

export const words = (title, cell) => ({ title, cell, attributes: {} });
export const figures = (title, cell) => ({ title, cell, attributes: { class: "figure" } });

export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
export const clipped = (...parts) => {
  const span = html("span", { class: "clipped" }, parts);
  return fill(span, { title: span.textContent }, []);
};
export const keyed = (colour, ...text) => html("span", {}, html("i", { class: `swatch ${colour}` }), text);
