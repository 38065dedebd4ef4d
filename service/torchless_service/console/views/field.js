// One input of the form. An editor is `{ element, read, set }`; `read` throws if what was entered is no value.

import { el, select } from "../dom.js";
import { type } from "../format.js";
import { spell, wholeNumber } from "../tensors/text.js";
import { fromJson } from "../tensors/wire.js";
import { tensorEditor } from "./tensor-editor.js";

const WHOLE = /^[-+]?\d+$/;
const REAL = /^([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|NaN|[-+]?Infinity)$/;

/** `example` is a real value of the input, if the program has one. */
export function inputField(spec, index, example) {
  if (spec.tag === "None" || "value" in spec) return fixedField(spec);
  const editor = spec.tag === "Tensor" ? tensorEditor(spec, example) : scalarEditor(spec);
  const none = el("input", { type: "checkbox", onchange: () => (editor.element.hidden = none.checked) });
  const element = frame(spec, spec.nullable && el("label.check", none, "None"), editor.element);
  element.toggleAttribute("data-takes-files", spec.tag === "Tensor");
  element.addEventListener("file", ({ detail }) => {
    editor.element.hidden = none.checked = false;
    editor.open(detail);
  });
  return {
    element,
    read() {
      try {
        return none.checked ? { tag: "None" } : editor.read();
      } catch (error) {
        throw new Error(`input ${index} (${spec.name}): ${error.message}`);
      }
    },
    /** Without a value, it takes its default. */
    set(value) {
      const isNone = value ? value.tag === "None" : spec.default === null;
      editor.element.hidden = none.checked = isNone && Boolean(spec.nullable);
      editor.set(isNone ? undefined : value);
    },
  };
}

function fixedField(spec) {
  const note = "value" in spec && el("span.hint", "fixed at ", el("code", spell(spec.value)));
  return { element: frame(spec, note), read: () => fromJson({ tag: spec.tag, value: spec.value }), set() {} };
}

function frame(spec, aside, body) {
  const header = el("header", el("h3", spec.name), el("code.type", type(spec)), aside);
  return el("div.field", { role: "group", "aria-label": spec.name }, header, body);
}

function scalarEditor(spec) {
  const attributes = { "aria-label": `Value of ${spec.name}`, spellcheck: "false" };
  const element = spec.tag === "Bool" ? select(["false", "true"], attributes) : el("input", attributes);
  let given;
  return {
    element,
    // A box cannot hold every string, so one that was not edited is sent as it came.
    read: () => (given?.shown === element.value ? given.value : scalarOf(spec.tag, element.value)),
    set(value) {
      element.value = spell(value?.value ?? spec.default ?? { Bool: false, String: "" }[spec.tag] ?? 1);
      given = value && { value, shown: element.value };
    },
  };
}

/** With no tag, the method takes either kind of number. */
function scalarOf(tag, text) {
  if (tag === "String") return { tag, value: text };
  if (tag === "Bool") return { tag, value: text === "true" };
  if (tag !== "Double" && WHOLE.test(text.trim())) return { tag: "Int", value: BigInt(text) };
  if (tag === "Int" && wholeNumber(text.trim())) return { tag, value: BigInt(wholeNumber(text.trim())) };
  if (tag !== "Int" && REAL.test(text.trim())) return { tag: "Double", value: Number(text) };
  throw new Error(`“${text}” is not ${tag === "Int" ? "an integer" : "a number"}`);
}
