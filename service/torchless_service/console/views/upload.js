// Uploading a program. There is one card, which keeps its progress while another page is open.

import * as api from "../api.js";
import { button, card, el, fill, labelled, problem, toast } from "../dom.js";
import { bytes, duration } from "../format.js";
import { linkTo } from "../route.js";
import { refresh, server } from "../server.js";

const PROGRAM = /\.(pt2|b?pte|ptl|onnx)$/i;
const DATA = /[._](ptd|data|bin)$/i;
const LARGE_BYTES = 2 ** 24;

const handleBox = el("input", { placeholder: "The file's name", maxlength: 128, spellcheck: "false" });
const modelBox = el("input", { placeholder: "If the archive has several", spellcheck: "false" });
const status = el("div.upload");
const picker = el("input", { type: "file", multiple: true, hidden: true, onchange: onPick });

/** The files of a load that failed, to which a missing one can be added. */
let kept = [];
let isBusy = false;

export const uploadCard = card(
  "Load a program",
  null,
  el(
    "div.dropzone",
    el("strong", "Drop a program anywhere on this page"),
    el("p", ".pt2, .pte, .ptl, .pt, .mar or .onnx, together with its data files"),
    button("Choose files", chooseFiles, { class: "primary" }),
    picker,
  ),
  status,
  el("div.options", labelled("Handle (replaces a module that has it)", handleBox), labelled("Model name", modelBox)),
);

export async function upload(given) {
  if (isBusy) return toast("Another program is still loading");
  location.hash = "";
  const isAddition = !programsIn(given).length || !programsIn(kept).length;
  const files = isAddition
    ? [...kept.filter(({ name }) => !given.some((file) => file.name === name)), ...given]
    : given;
  isBusy = true;
  try {
    await load(files);
    kept = [];
    handleBox.value = modelBox.value = "";
    fill(status);
  } catch (error) {
    kept = files;
    const actions = el(
      "div.actions",
      button("Try again", () => upload([])),
      button("Clear", clear),
    );
    fill(status, error.name !== "AbortError" && [fileList(files), problem(error), actions]);
  } finally {
    isBusy = false;
  }
}

export function chooseFiles() {
  picker.click();
}

function onPick() {
  if (picker.files.length) upload([...picker.files]);
  picker.value = "";
}

function clear() {
  kept = [];
  fill(status);
}

/** The server knows a format by its bytes, so a file with an unusual name may be a program too. */
function programsIn(files) {
  const named = files.filter(({ name }) => PROGRAM.test(name));
  return named.length ? named : files.filter(({ name }) => !DATA.test(name));
}

async function load(files) {
  const [program, ...others] = programsIn(files);
  if (!program) throw new Error("These are data files. Add the program that they belong to.");
  if (others.length) throw new Error("There are several programs here. Load one at a time.");
  if (handleBox.value.includes("/")) throw new Error("A handle cannot have a slash in it.");
  const body = new FormData();
  for (const file of files) body.append(file === program ? "program" : "data", file);
  if (modelBox.value) body.append("model_name", modelBox.value);

  const progress = showProgress(files);
  try {
    await refresh();
    const path = api.modulePath(handleBox.value.trim() || freeHandle(program.name));
    if (files.some(({ size }) => size > LARGE_BYTES)) await requirePermission(path);
    const { handle } = await api.json("PUT", path, { body, ...progress.options });
    await refresh();
    toast(`Loaded ${handle} in ${duration(progress.seconds())}`);
    if (uploadCard.isConnected) location.hash = linkTo(handle);
  } finally {
    progress.stop();
  }
}

/** An empty request finds out that a key is needed before gigabytes are sent without one. */
async function requirePermission(path) {
  await api.json("PUT", path).catch((error) => {
    if (error.status !== 400) throw error;
  });
}

/** A dropped file never replaces a module unasked. */
function freeHandle(fileName) {
  const stem = fileName
    .replace(/\.[^.]*$/, "")
    .replace(/^[. ]*$/, "model")
    .slice(0, 120)
    .toWellFormed();
  for (let number = 1; ; number++) {
    const handle = number === 1 ? stem : `${stem}-${number}`;
    if (!server.modules.some((module) => module.handle === handle)) return handle;
  }
}

function showProgress(files) {
  const [bar, stage, stopper] = [el("progress", { "aria-label": "Progress" }), el("span"), new AbortController()];
  const cancel = button("Cancel", () => stopper.abort());
  const started = performance.now();
  const seconds = () => (performance.now() - started) / 1000;
  let sent = { loaded: 0, total: files.reduce((total, { size }) => total + size, 0) };
  const draw = () => {
    const isSent = sent.loaded >= sent.total;
    if (isSent) bar.removeAttribute("value");
    else bar.value = sent.loaded / sent.total;
    cancel.hidden = isSent; // by then the server has the file, and would load it anyway
    stage.textContent = isSent
      ? `Compiling and warming up, ${seconds().toFixed(1)} s`
      : `Uploading, ${bytes(sent.loaded)} of ${bytes(sent.total)}`;
  };
  const timer = setInterval(draw, 100);
  draw();
  fill(status, fileList(files), bar, el("div.actions", stage, cancel));
  status.scrollIntoView({ block: "nearest" });
  const options = { signal: stopper.signal, onprogress: (event) => (sent = event) };
  return { options, seconds, stop: () => clearInterval(timer) };
}

function fileList(files) {
  return el(
    "ul",
    files.map(({ name, size }) => el("li", el("code", name), el("span.hint", bytes(size)))),
  );
}
