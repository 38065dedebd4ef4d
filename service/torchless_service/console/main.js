// The frame around every page: the list of modules, navigation and shortcuts.

import { button, el, empty, fill, problem, whenChanged } from "./dom.js";
import { watchDrops } from "./drops.js";
import { askForKey } from "./key.js";
import { chooseFiles } from "./loading/form.js";
import { currentPlace, linkTo } from "./route.js";
import { isClone, keepFresh, server, unavailableOf, unlock } from "./server.js";
import { absentPage } from "./views/absent.js";
import { modulePage } from "./views/module.js";
import { overviewPage } from "./views/overview.js";
import { isFailure } from "./views/verification.js";

const STATUSES = { connected: "Connected", locked: "Needs a key", unreachable: "Not answering" };

const main = document.querySelector("main");
const page = document.getElementById("page");

const showStatus = whenChanged((status) => {
  Object.assign(document.getElementById("connection"), { className: status, textContent: STATUSES[status] });
});

const showList = whenChanged((current, entries) => {
  const item = ([handle, note]) => {
    const attributes = { href: linkTo({ handle }), title: handle, "aria-current": handle === current && "page" };
    return el("li", el("a", attributes, el("span.name", handle), el("span.format", note)));
  };
  fill(document.getElementById("modules"), entries.map(item));
  document.getElementById("overview").ariaCurrent = current === null ? "page" : null;
});

const showPage = whenChanged((shutAs, { handle, pin, method }, module, unavailable) => {
  document.title = handle ? `${handle} · torchless` : "torchless";
  if (shutAs) fill(page, shutPage());
  else if (handle === null) fill(page, overviewPage());
  else fill(page, module ? modulePage({ ...module, pin }, method) : absentPage({ handle, pin }, unavailable));
});

/** What stays the same while a program is loaded. `stateful` does not: a call can show that a .ptl has state. */
function lasting(module) {
  const { handle, label, digest, format, methods, tasks, warnings } = module;
  const failedWarmUp = module.warm_up?.results.some(isFailure);
  return { handle, label, digest, format, methods, tasks, warnings, isClone: isClone(module), failedWarmUp };
}

function update() {
  const { status } = server;
  if (status === "connecting") return;
  const modules = server.modules.map(lasting);
  const place = currentPlace();
  // A page that is open outlasts an outage.
  const isShut = status === "locked" || (status === "unreachable" && !modules.length);
  const listed = modules.find(({ handle }) => handle === place.handle);
  const isPinned = ({ handle, version }) => handle === place.handle && String(version) === place.pin;
  const digest = place.pin ? server.versions.find(isPinned)?.digest : listed?.digest;
  const module = listed && digest ? { ...listed, digest } : null;
  const unavailable = place.pin ? server.unavailable.filter(isPinned) : unavailableOf(place.handle);
  const notes = new Map([
    ...server.unavailable.map(({ handle, state }) => [handle, state]),
    ...modules.map(({ handle, format, isClone }) => [handle, isClone ? "clone" : format]),
  ]);
  showStatus(status);
  showList(place.handle, [...notes]);
  showPage(isShut && status, place, module, module ? null : unavailable);
}

function shutPage() {
  if (server.status !== "locked") return empty("The server is not answering", problem(server.error));
  const enter = button("Enter a key", unlock, { class: "primary" });
  return empty("This server needs a key", el("p", "It is the one that was given as --api-key or --admin-key."), enter);
}

/** On a server where only changes need a key, no key but the admin's is of any use. */
function changeKey() {
  const needsAdmin = server.setup?.has_admin_key && !server.setup.needs_key;
  askForKey("Requests will carry this key. Leave it empty to forget the present one.", { needsAdmin, mayForget: true });
}

addEventListener("keydown", (event) => {
  const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  const form = page.querySelector("form.call");
  if (!isShortcut || !form || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  form.requestSubmit();
});
addEventListener("hashchange", () => {
  update();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
document.getElementById("load").addEventListener("click", chooseFiles);
document.getElementById("change-key").addEventListener("click", changeKey);
server.addEventListener("update", update);
watchDrops();
keepFresh();
