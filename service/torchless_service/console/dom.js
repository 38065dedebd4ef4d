// Builds the page. A string child always becomes a text node, and nothing in the console parses HTML.

import { stringify } from "./json.js";

/** `el("a.tab", { href, onclick }, "text")`. Attributes and children that are null or false are left out. */
export const el = (selector, ...rest) => build("http://www.w3.org/1999/xhtml", selector, rest);
export const svg = (selector, ...rest) => build("http://www.w3.org/2000/svg", selector, rest);

const isPresent = (item) => item != null && item !== false;

function build(namespace, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElementNS(namespace, tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (isPresent(value)) node.setAttribute(name, value);
  }
  return fill(node, rest);
}

/** Replaces the node's children. If the keyboard's focus was among them, it goes to the control that is like it. */
export function fill(node, ...children) {
  const focused = document.activeElement;
  const hadFocus = node !== focused && node.contains(focused);
  node.replaceChildren(...children.flat(Infinity).filter(isPresent));
  if (hadFocus) counterpart(focused, node)?.focus({ preventScroll: true });
  return node;
}

function counterpart(control, node) {
  const name = (each) => each.getAttribute("href") ?? each.ariaLabel ?? each.textContent;
  const found = [...node.querySelectorAll(control.localName)].find((each) => name(each) === name(control));
  return control.isConnected ? control : (found ?? node.closest("main"));
}

export const button = (text, onclick, attributes) => el("button", { type: "button", onclick, ...attributes }, text);
export const labelled = (text, control) => el("label", el("span", text), control);
export const stacked = (text, control) => el("label.stacked", el("span", text), control);
export const textBox = (value, rows = 3) => Object.assign(el("textarea.prose", { rows }), { value });
export const empty = (title, ...more) => el("div.empty", el("strong", title), more);

export function select(options, attributes = {}) {
  return el(
    "select",
    attributes,
    options.map((text) => el("option", { value: text }, text)),
  );
}

export function card(title, tools, ...body) {
  return el("section.card", { "aria-label": title }, el("header", el("h2", title), tools), body);
}

export function table(headings, rows) {
  const head = el(
    "tr",
    headings.map((text) => el("th", { scope: "col" }, text)),
  );
  const body = rows.map((cells) => tableRow(headings, cells));
  return el("div.scrolls", el("table", el("thead", head), el("tbody", body)));
}

/** On a phone a row wraps, and each cell shows its heading. */
export function tableRow(headings, cells) {
  return el(
    "tr",
    cells.map((cell, column) => el("td", { "data-heading": headings[column] }, cell)),
  );
}

/** Names with their values. Those without a value are left out. */
export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => isPresent(value) && value !== "");
  return el(
    "dl.facts",
    known.map(([name, value]) => el("div", el("dt", name), el("dd", value))),
  );
}

/** Rows of `{ name, text, share }`, each with a bar that is `share` of the full width. */
export function ranking(rows) {
  const row = ({ name, text, share }) => {
    const bar = el("span.bar", el("span"));
    bar.firstChild.style.width = `${100 * share}%`;
    return el("li", el("span.name", { title: name }, name), bar, el("span.number", text));
  };
  return el("ol.ranking", rows.map(row));
}

/** Buttons of which one is pressed. `onchoose` is called at once for the first choice. */
export function switcher(label, names, onchoose, first = names[0]) {
  const choose = (name) => {
    for (const each of buttons) each.setAttribute("aria-pressed", each.textContent === name);
    onchoose(name);
  };
  const buttons = names.map((name) => button(name, () => choose(name)));
  choose(first);
  return el("div.switcher", { role: "group", "aria-label": label }, buttons);
}

export function problem({ code, message }, advice) {
  const heading = typeof code === "string" && el("strong", code);
  return el("div.problem", { role: "alert" }, heading, el("p", message), advice && el("p.advice", advice));
}

/** Marks the button busy until the work is done. A disabled button would lose the keyboard's focus. */
export async function whileBusy(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await work();
  } finally {
    control.ariaBusy = null;
  }
}

/** Gives a function that calls `draw` only with facts that differ from the last, so polling disturbs no typing. */
export function whenChanged(draw) {
  let drawn;
  return (...facts) => {
    const text = stringify(facts);
    if (text !== drawn) draw(...facts);
    drawn = text;
  };
}

/** Opens a dialog, and gives the value of the button that closed it. That is empty if it was cancelled. */
export function answerTo(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

/** `answers` has the class of each answer's button, by its text. */
export async function question(title, text, answers) {
  const buttons = Object.entries(answers).map(([value, look]) => el("button", { value, class: look }, value));
  const actions = el("div.actions", buttons, el("button", { value: "", autofocus: true }, "Cancel"));
  const form = el("form", { method: "dialog" }, el("h2", title), el("p", text), actions);
  const dialog = el("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  return answerTo(dialog).finally(() => dialog.remove());
}

export function toast(text) {
  const note = el("p", text);
  fill(document.getElementById("toast"), note);
  setTimeout(() => note.remove(), 4000);
}

export function download(name, parts) {
  const href = URL.createObjectURL(new Blob(parts));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
