// What can be done to a module.

import * as api from "../api.js";
import { button, fill, problem, question, toast, whileBusy } from "../dom.js";
import { isCancellation } from "../http.js";
import { linkTo } from "../route.js";
import { moduleCalled, noteClone, requireAdmin } from "../server.js";
import { verification } from "./verification.js";

/** A button that is busy while it works, and puts a failure into `notices`. */
export function action(name, notices, work, attributes) {
  const onclick = ({ target }) => {
    fill(notices);
    whileBusy(target, work).catch((error) => isCancellation(error) || fill(notices, problem(error)));
  };
  return button(name, onclick, attributes);
}

export async function verify(module, notices) {
  const report = await api.json("POST", api.modulePath(module, "verify"));
  fill(
    notices,
    verification(report, () => fill(notices)),
  );
}

export async function reset(module) {
  await api.json("POST", api.modulePath(module, "reset"));
  toast("The state is back at its start");
}

export async function clone(module) {
  const made = await api.json("POST", api.modulePath(module, "clone"));
  await noteClone(made.handle, made);
  location.hash = linkTo(made);
  toast(`This clone of ${module.handle} has fresh state, and expires when idle`);
}

/** Of a module that is pinned, only that version. */
export async function unload(module) {
  const name = module.pin ? `version ${module.pin} of ${module.handle}` : module.handle;
  const consequence = `Running calls finish first. Its state is lost, and later calls ${module.pin ? "to it " : ""}get a 404.`;
  const { versions = [], traffic = {} } = moduleCalled(module.handle) ?? {};
  if (versions.length > 1 && traffic[module.pin])
    throw new Error("It has traffic. Send that to another version first.");
  if (!(await question(`Unload ${name}?`, consequence, { Unload: "danger" }))) return;
  if (!module.isClone) await requireAdmin();
  await api.text("DELETE", api.modulePath(module));
  location.hash = module.pin ? linkTo({ handle: module.handle }) : "";
  await noteClone(module.handle, null);
  toast(`Unloaded ${name}`);
}
