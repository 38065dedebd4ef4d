// Puts an upload under a handle. The server reserves the name, so nothing is replaced unless the user has said so.

import * as api from "../api.js";
import { question } from "../dom.js";
import { cancellation } from "../http.js";
import { isTaken, moduleCalled, refresh, unavailableOf } from "../server.js";

/** Under the stem, with a number added if that is taken. Gives the module's description. */
export async function putUnderFreeHandle(stem, options) {
  const usable = stem
    .replace(/^[. ]*$/, "model")
    .slice(0, 120)
    .toWellFormed();
  for (let number = 1; ; number++) {
    const handle = number === 1 ? usable : `${usable}-${number}`;
    const module = !isTaken(handle) && (await putIfNew(api.modulePath({ handle }), options));
    if (module) return module;
  }
}

/** If the handle is taken, it asks what to do. */
export async function putUnder(handle, options) {
  if (handle.includes("/")) throw new Error("A handle cannot have a slash in it.");
  if (/^[. ]*$/.test(handle)) throw new Error("A handle cannot be only dots.");
  const path = api.modulePath({ handle });
  let module = !isTaken(handle) && (await putIfNew(path, options));
  while (!module) {
    await refresh();
    const numbers = [...(moduleCalled(handle)?.versions ?? []), ...unavailableOf(handle).map(({ version }) => version)];
    const next = Math.max(0, ...numbers.map(Number)) + 1;
    const answer = await question(
      `${handle} is taken`,
      "A replacement unloads all its versions. A new version gets every call, unless its traffic has been set.",
      { Replace: "danger", [`Add as version ${next}`]: "" },
    );
    if (!answer) throw cancellation();
    if (answer === "Replace") return api.json("PUT", path, options);
    module = await putIfNew(api.modulePath({ handle }, "versions", next), options);
  }
  return module;
}

/** Gives null if someone else has taken the name. */
function putIfNew(path, options) {
  return api.json("PUT", path, { ...options, headers: { "If-None-Match": "*" } }).catch((error) => {
    if (error.status === 412) return null;
    throw error;
  });
}
