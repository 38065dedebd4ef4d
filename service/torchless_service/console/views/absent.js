// The page of a handle that has no module to call.

import * as api from "../api.js";
import { el, empty, problem } from "../dom.js";
import { isClone, noteClone, server } from "../server.js";
import { action, unload } from "./actions.js";

const CLONE_HANDLE = /^[0-9a-f]{32}$/;

/** `unavailable` has the handle's versions that are loading, or that failed to. */
export function absentPage({ handle, pin }, unavailable) {
  if (unavailable.some(({ state }) => state === "loading")) return empty(`${handle} is loading…`);
  if (unavailable.length) return failedPage({ handle, pin }, unavailable);
  const back = el("a", { href: "#" }, "Go to the overview");
  const reason = pin ? `${handle} has no version ${pin}.` : `No module has the handle ${handle}.`;
  const missing = empty("This module is not available", el("p", reason), back);
  if (pin || server.isAdmin || !CLONE_HANDLE.test(handle)) return missing;

  const page = empty("Looking for the clone…");
  api.json("GET", api.modulePath({ handle })).then(
    (module) => isClone(module) && noteClone(handle, module),
    () => page.replaceWith(missing),
  );
  return page;
}

function failedPage({ handle, pin }, unavailable) {
  const notices = el("div.stack");
  const advice = "To replace it, type its handle on the overview, and drop a program.";
  const actions = el(
    "div.actions",
    action("Unload", notices, () => unload({ handle, pin })),
  );
  return [
    el("header.title", el("h1", handle), el("span.badge.failed", "failed to load"), actions),
    notices,
    unavailable.map(({ version, reason }) => problem({ code: `Version ${version}`, message: reason }, advice)),
  ];
}
