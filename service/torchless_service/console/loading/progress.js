// How an upload is going. It is shown above whichever page is open.

import { button, card, el, fill, problem } from "../dom.js";
import { bytes, plural } from "../format.js";
import { adviceOn } from "./advice.js";

const MOST_LISTED = 4;

const place = document.getElementById("loading");

export const clearProgress = () => fill(place);

/** `{ options, stop }`, where `options` are for the request. */
export function showProgress(files) {
  const bar = el("progress", { "aria-label": "Progress" });
  const stage = el("span");
  const stopper = new AbortController();
  const cancel = button("Cancel", () => stopper.abort());
  let sentAt = performance.now();
  let sent = { loaded: 0, total: sizeOf(files) };
  const draw = () => {
    const isSent = sent.loaded >= sent.total;
    if (isSent) bar.removeAttribute("value");
    else bar.value = sent.loaded / sent.total;
    cancel.hidden = isSent; // by then the server has the file, and would load it anyway
    stage.textContent = isSent
      ? `Compiling and warming up, ${((performance.now() - sentAt) / 1000).toFixed(1)} s`
      : `Uploading, ${bytes(sent.loaded)} of ${bytes(sent.total)}`;
  };
  const timer = setInterval(draw, 100);
  draw();
  show("Loading", files, bar, el("div.actions", stage, cancel));
  const onprogress = (event) => {
    sent = event;
    sentAt = performance.now();
  };
  const options = { signal: stopper.signal, onprogress };
  return { options, stop: () => clearInterval(timer) };
}

export function showRefusal(files, error, buttons) {
  show("Not loaded", files, problem(error, adviceOn(error)), el("div.actions", buttons));
}

const sizeOf = (files) => files.reduce((total, { size }) => total + size, 0);

function show(title, files, ...body) {
  const row = (name, size) => el("li", name, el("span.hint", bytes(size)));
  const rest = files.slice(MOST_LISTED);
  const list = el(
    "ul",
    files.slice(0, MOST_LISTED).map(({ name, size }) => row(el("code", name), size)),
    rest.length > 0 && row(`and ${plural(rest.length, "other file")}`, sizeOf(rest)),
  );
  fill(place, card(title, null, el("div.upload", list, body)));
  place.scrollIntoView({ block: "nearest" });
}
