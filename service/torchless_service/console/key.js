// The key that requests carry, and the dialog that asks for it.

import { answerTo } from "./dom.js";
import { exchange, textOf } from "./http.js";
import { parse } from "./json.js";

const STORED_AS = "torchless-key";
let asking = null;

export const currentKey = () => sessionStorage.getItem(STORED_AS);

/**
 * Gives whether the key was changed, and then fires `keychange` on the window. The key in use stays until the server
 * has accepted the new one. Requests that are refused together share one dialog.
 */
export function askForKey(reason, { needsAdmin = false, mayForget = false } = {}) {
  return (asking ??= ask(reason, needsAdmin, mayForget).finally(() => (asking = null)));
}

async function ask(reason, needsAdmin, mayForget) {
  const field = document.getElementById("key");
  for (;;) {
    document.getElementById("key-reason").textContent = reason;
    const answer = await answerTo(document.getElementById("key-dialog"));
    const key = field.value.trim();
    field.value = "";
    if (!answer) return false;
    if (!key && !mayForget) continue;
    reason = key && (await objectionTo(key, needsAdmin));
    if (reason) continue;
    sessionStorage.setItem(STORED_AS, key);
    dispatchEvent(new Event("keychange"));
    return true;
  }
}

async function objectionTo(key, needsAdmin) {
  try {
    const list = parse(textOf(await exchange("GET", "console/modules", { key })));
    return needsAdmin && !list.is_admin ? "That is not the admin key." : null;
  } catch (error) {
    return error.status === 401 ? "That key was refused." : error.message;
  }
}
