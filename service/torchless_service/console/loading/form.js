// The card that loads a program, and the course of an upload.

import { button, card, el, labelled, select, toast } from "../dom.js";
import { isCancellation } from "../http.js";
import { linkTo } from "../route.js";
import { refresh, requireAdmin, server } from "../server.js";
import { isProgram, partsOf, programsIn, requireUnchanged } from "./files.js";
import { putUnder, putUnderFreeHandle } from "./naming.js";
import { clearProgress, showProgress, showRefusal } from "./progress.js";

const DEFAULT = "The server's";

const handleBox = el("input", { placeholder: "The file's or folder's name", maxlength: 128, spellcheck: "false" });
const modelBox = el("input", { placeholder: "If the archive has several", spellcheck: "false" });
const precisionBox = select([DEFAULT, "float32", "int8", "int4", "auto"]);
const filePicker = el("input", { type: "file", multiple: true, hidden: true, onchange: onPick });
const folderPicker = el("input", { type: "file", webkitdirectory: true, hidden: true, onchange: onPick });

/** `{ files, choices, error }` of a load that failed, to which a missing file can be added. */
let failed = null;
let isBusy = false;

export const uploadCard = card(
  "Load a program",
  null,
  el(
    "div.dropzone",
    el("strong", "Drop a program or a model's folder anywhere on this page"),
    el("p", ".pt2, .pte, .ptl, .pt, .mar or .onnx, with its data files and its tokenizer or image settings"),
    el(
      "div.actions",
      button("Choose files", chooseFiles, { class: "primary" }),
      button("Choose a folder", () => folderPicker.click()),
    ),
    filePicker,
    folderPicker,
  ),
  el(
    "div.options",
    labelled("Handle", handleBox),
    labelled("Model name", modelBox),
    labelled("Precision", precisionBox),
  ),
);

/** Each of those given is `{ path, file }`. */
export async function upload(given) {
  if (isBusy) return toast("Another program is still loading");
  const earlier = continues(given) ? failed : null;
  const kept = earlier?.files.filter(({ path }) => !given.some((each) => each.path === path)) ?? [];
  const files = [...kept, ...given];
  // What is in the card's boxes counts only while it can be seen.
  const choices = uploadCard.isConnected ? typedChoices() : (earlier?.choices ?? {});
  isBusy = true;
  try {
    await load(files, choices);
    clear();
  } catch (error) {
    if (isCancellation(error)) return forgetFiles();
    failed = { files, choices, error };
    const buttons = [button("Try again", () => upload([])), button("Clear", clear)];
    showRefusal(
      files.map(({ file }) => file),
      error,
      buttons,
    );
  } finally {
    isBusy = false;
  }
}

export function chooseFiles() {
  filePicker.click();
}

function onPick({ target }) {
  const files = [...target.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));
  target.value = "";
  if (files.length) upload(files.filter(({ path }) => !path.includes("/.")));
}

/** Whether these files add to the load that failed. Another program or another folder starts afresh. */
function continues(given) {
  if (!failed) return false;
  const [program] = programsIn(given);
  const earlier = programsIn(failed.files);
  if (!program) return true;
  if (!earlier.length) return !program.path.includes("/");
  const mayBeData = failed.error.code === "InvalidExternalData" && !isProgram(program.path);
  return mayBeData || earlier.every(({ path }) => path === program.path);
}

function typedChoices() {
  const precision = precisionBox.value !== DEFAULT && precisionBox.value;
  return { handle: handleBox.value.trim(), model_name: modelBox.value.trim(), precision };
}

function forgetFiles() {
  failed = null;
  clearProgress();
}

function clear() {
  forgetFiles();
  handleBox.value = "";
  modelBox.value = "";
  precisionBox.value = DEFAULT;
}

async function load(files, { handle, ...fields }) {
  const place = location.hash;
  await requireAdmin();
  const { stem, parts } = partsOf(files, server.setup.assets);
  await requireUnchanged(parts);
  const body = new FormData();
  for (const { role, name, file } of parts) body.append(role, file, name);
  for (const [name, value] of Object.entries(fields)) if (value) body.append(name, value);

  const progress = showProgress(parts.map(({ file }) => file));
  try {
    const options = { body, ...progress.options };
    const module = await (handle ? putUnder(handle, options) : putUnderFreeHandle(stem, options));
    await refresh();
    toast(`Loaded ${module.handle}`);
    if (location.hash === place) location.hash = linkTo(module);
  } catch (error) {
    if (error.status === 0) await requireUnchanged(parts);
    throw error;
  } finally {
    progress.stop();
  }
}
