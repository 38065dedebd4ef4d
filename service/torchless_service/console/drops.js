// Sends dropped files where they belong. An element with `data-takes-files` gets one as the detail of a `file` event.

import { toast } from "./dom.js";
import { isProgram } from "./loading/files.js";
import { upload } from "./loading/form.js";

const VALUES = /\.(np[yz]|[ct]sv|safetensors|png|jpe?g|webp|gif|bmp|avif|heic|tiff?)$/i;
const SAVED_TENSOR = /\.pth?$/i;
const TAKER = "[data-takes-files]";
const MOST_FILES = 2000;

export function watchDrops() {
  addEventListener("drop", onDrop);
  addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dropping"));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
}

function onDrop(event) {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  const input = event.target.closest(`form.call .field, ${TAKER}`);
  if (entries.some((entry) => entry.isDirectory)) filesUnder(entries).then(upload, (error) => toast(error.message));
  else if (files.some(({ name }) => isProgram(name) && !(input && SAVED_TENSOR.test(name)))) upload(loose(files));
  else if (input) give(files, input);
  else if (files.every(({ name, type }) => VALUES.test(name) || type.startsWith("image/"))) giveToOnlyInput(files);
  else upload(loose(files));
}

const loose = (files) => files.map((file) => ({ path: file.name, file }));

function give(files, input) {
  if (!input.matches(TAKER)) toast("This input takes no file");
  else if (files.length > 1) toast("An input takes one file at a time");
  else input.dispatchEvent(new CustomEvent("file", { detail: files[0] }));
}

function giveToOnlyInput(files) {
  const inputs = document.querySelectorAll(TAKER);
  if (inputs.length === 1) give(files, inputs[0]);
  else if (inputs.length) toast("There are several inputs. Drop the file on the one that it is for.");
  else toast("This is no program. Open a module that takes it, and drop it on the input.");
}

/** As `{ path, file }`, without those that are hidden. */
async function filesUnder(entries, found = []) {
  for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
    if (found.length > MOST_FILES) throw new Error(`There are over ${MOST_FILES} files. Drop one model's folder.`);
    if (entry.isDirectory) await filesUnder(await entriesOf(entry), found);
    else found.push({ path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) });
  }
  return found;
}

/** A reader gives a folder's entries a few at a time. */
async function entriesOf(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const more = await new Promise(reader.readEntries.bind(reader));
    if (!more.length) return entries;
    entries.push(...more);
  }
}
