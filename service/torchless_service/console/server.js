// What is known of the server, kept fresh by polling. Nothing here makes a request that is bound to be refused.

import * as api from "./api.js";
import { cancellation } from "./http.js";
import { parse, stringify } from "./json.js";
import { askForKey, currentKey } from "./key.js";
import { record } from "./metrics.js";

const POLL_MS = 1000;
const CLONES_STORED_AS = "torchless-clones";

/** It fires `update` after each poll. */
export const server = Object.assign(new EventTarget(), {
  /** connecting, connected, locked or unreachable */
  status: "connecting",
  error: null,
  modules: [],
  /** Of all handles, each with its `state`. */
  versions: [],
  /** Those of them that are loading, or that failed to. */
  unavailable: [],
  isAdmin: false,
  /** `{ needs_key, has_admin_key, assets }` */
  setup: null,
});

/** Those opened in this tab, since the server lists clones only to an admin. To poll one would keep it alive. */
const clones = new Map(parse(sessionStorage.getItem(CLONES_STORED_AS) ?? "[]"));
let polls = Promise.resolve();

export const isClone = (module) => module.warm_up === null;
export const moduleCalled = (handle) => server.modules.find((module) => module.handle === handle);
export const unavailableOf = (handle) => server.unavailable.filter((version) => version.handle === handle);
export const isTaken = (handle) => Boolean(moduleCalled(handle)) || unavailableOf(handle).length > 0;

/** Polls take turns, so an older answer never replaces a newer one. */
export const refresh = () => (polls = polls.then(poll));

export async function keepFresh() {
  addEventListener("keychange", refresh);
  await refresh();
  if (server.status === "locked") unlock();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    // A locked server is left alone until there is a key, so as not to fill its log with refusals.
    if (!document.hidden && server.status !== "locked") await refresh();
  }
}

export const unlock = () => askForKey("This server needs a key.");

/** Asks for the admin key if it is needed. Throws if the user cancels, or if the server lets no one make changes. */
export async function requireAdmin() {
  await refresh();
  if (server.status === "unreachable") throw server.error;
  const needsAdmin = server.setup.has_admin_key;
  while (server.status === "locked" || (needsAdmin && !server.isAdmin)) {
    const isEntered = await (needsAdmin ? askForKey("This needs the admin key.", { needsAdmin }) : unlock());
    if (!isEntered) throw cancellation();
    await refresh();
  }
  if (!server.isAdmin)
    throw new Error("Changes are off: other machines can reach this server, and it has no --admin-key.");
}

/** Without a description, it forgets the clone. */
export function noteClone(handle, description) {
  if (description) clones.set(handle, description);
  else clones.delete(handle);
  sessionStorage.setItem(CLONES_STORED_AS, stringify([...clones]));
  return refresh();
}

/** Calls `draw` now and after each poll, for as long as the node is on the page. */
export function live(node, draw) {
  const update = () => (node.isConnected ? draw() : server.removeEventListener("update", update));
  server.addEventListener("update", update);
  draw();
  return node;
}

async function poll() {
  try {
    if (server.status !== "connected") server.setup = await api.json("GET", "console/setup", quietly());
    if (server.setup.needs_key && !currentKey()) server.status = "locked";
    else await readModules();
  } catch (error) {
    server.status = error.status === 401 ? "locked" : "unreachable";
    server.error = error;
  }
  server.dispatchEvent(new Event("update"));
}

const quietly = () => ({ quiet: true, signal: AbortSignal.timeout(10_000) });

async function readModules() {
  const list = await api.json("GET", "console/modules", quietly());
  server.status = "connected";
  server.isAdmin = list.is_admin;
  server.modules = list.is_admin ? list.modules : [...list.modules, ...clones.values()];
  server.versions = list.versions;
  server.unavailable = list.versions.filter(({ state }) => state !== "ready");
  // A proxy may keep /metrics to itself, and the rest of the console works without it.
  await api.text("GET", "metrics", quietly()).then(record, () => {});
}
