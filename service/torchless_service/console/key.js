// The key that requests carry, and the dialog that asks for it.

import { accepted } from "./dom.js";

const STORED_AS = "torchless-key";
let asking = null;

export const currentKey = () => sessionStorage.getItem(STORED_AS);

/** Gives whether a key was entered. Requests that are refused together share one dialog. */
export function askForKey(reason) {
  return (asking ??= ask(reason).finally(() => (asking = null)));
}

async function ask(reason) {
  const field = document.getElementById("key");
  document.getElementById("key-reason").textContent = reason;
  const entered = await accepted(document.getElementById("key-dialog"));
  if (entered) sessionStorage.setItem(STORED_AS, field.value.trim());
  field.value = "";
  return entered;
}
