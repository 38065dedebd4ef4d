// The card that loads a program, and the course of an upload.

import { button, card, el, labelled, select, toast } from "../dom.js";
import { duration } from "../format.js";
import { isCancellation } from "../http.js";
import { linkTo } from "../route.js";
import { refresh, requireAdmin, server } from "../server.js";
import { partsOf, programsIn, requireUnchanged } from "./files.js";
import { putUnder, putUnderFreeHandle } from "./naming.js";
import { clearProgress, showProgress, showRefusal } from "./progress.js";

const DEFAULT = "The server's";

const handleBox = el("input", { placeholder: "The file's or folder's name", maxlength: 128, spellcheck: "false" });
const modelBox = el("input", { placeholder: "If the archive has several", spellcheck: "false" });
const precisionBox = select([DEFAULT, "float32", "int8", "int4", "auto"]);
const filePicker = el("input", { type: "file", multiple: true, hidden: true, onchange: onPick });
const folderPicker = el("input", { type: "file", webkitdirectory: true, hidden: true, onchange: onPick });

/** The files of a load that failed, to which a missing one can be added. */
let kept = [];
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
  const files = withKept(given);
  isBusy = true;
  try {
    await load(files);
    clear();
  } catch (error) {
    if (isCancellation(error)) return forgetFiles();
    kept = files;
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

/** Another program starts afresh. Anything else is added, and takes the place of a file of its name. */
function withKept(given) {
  const [program] = programsIn(given);
  const [keptProgram] = programsIn(kept);
  if (program && keptProgram && !programsIn(kept).every(({ path }) => path === program.path)) return given;
  return [...kept.filter(({ path }) => !given.some((each) => each.path === path)), ...given];
}

function forgetFiles() {
  kept = [];
  clearProgress();
}

function clear() {
  forgetFiles();
  handleBox.value = "";
  modelBox.value = "";
  precisionBox.value = DEFAULT;
}

async function load(files) {
  const place = location.hash;
  await requireAdmin();
  const { stem, parts } = partsOf(files, server.setup.assets);
  await requireUnchanged(parts);
  const body = new FormData();
  for (const { role, name, file } of parts) body.append(role, file, name);
  if (modelBox.value.trim()) body.append("model_name", modelBox.value.trim());
  if (precisionBox.value !== DEFAULT) body.append("precision", precisionBox.value);

  const progress = showProgress(parts.map(({ file }) => file));
  try {
    const handle = handleBox.value.trim();
    const options = { body, ...progress.options };
    const module = await (handle ? putUnder(handle, options) : putUnderFreeHandle(stem, options));
    await refresh();
    toast(`Loaded ${module.handle} in ${duration(progress.seconds())}`);
    if (location.hash === place) location.hash = linkTo(module);
  } catch (error) {
    if (error.status === 0) await requireUnchanged(parts);
    throw error;
  } finally {
    progress.stop();
  }
}
