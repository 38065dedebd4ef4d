// What is known of the server, kept fresh by polling.

import * as api from "./api.js";
import { record } from "./metrics.js";

const POLL_MS = 1000;

/** `status` is connecting, connected, locked or unreachable. It fires `update` after each poll. */
export const server = Object.assign(new EventTarget(), { status: "connecting", modules: [], error: null });

/** Those opened here that the server lists only to an admin. To poll one would keep it from expiring. */
export const clones = new Map();

export const isClone = (module) => module.warm_up === null;

let polls = Promise.resolve();

/** Polls take turns, so an older answer never replaces a newer one. */
export const refresh = (options) => (polls = polls.then(() => poll(options)));

export async function keepFresh() {
  for (let quiet = false; ; quiet = true) {
    // A locked server is left alone until there is a key, so as not to fill its log with refusals.
    if (!quiet || (!document.hidden && server.status !== "locked")) await refresh({ quiet });
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** Finds a handle that is not listed. Throws the server's reason if it has none such. */
export async function lookUp(handle) {
  const module = await api.json("GET", api.modulePath(handle));
  if (isClone(module)) clones.set(handle, module);
  await refresh();
}

/** Calls `draw` now and after each poll, for as long as the node is on the page. */
export function live(node, draw) {
  const update = () => (node.isConnected ? draw() : server.removeEventListener("update", update));
  server.addEventListener("update", update);
  draw();
  return node;
}

async function poll({ quiet = true } = {}) {
  const options = () => ({ quiet, signal: quiet ? AbortSignal.timeout(10_000) : undefined });
  try {
    const { modules } = await api.json("GET", "v1/modules", options());
    for (const { handle } of modules) clones.delete(handle);
    Object.assign(server, { status: "connected", modules: [...modules, ...clones.values()], error: null });
    // A proxy may keep /metrics to itself, and the rest of the console works without it.
    await api.text("GET", "metrics", options()).then(record, () => {});
  } catch (error) {
    Object.assign(server, { status: error.status === 401 ? "locked" : "unreachable", error });
  }
  server.dispatchEvent(new Event("update"));
}
