// The frame around every page: the list of modules, navigation and dropped files.

import { button, el, empty, fill, problem, toast, whenChanged } from "./dom.js";
import { askForKey } from "./key.js";
import { currentPlace, linkTo } from "./route.js";
import { isClone, keepFresh, lookUp, refresh, server } from "./server.js";
import { modulePage } from "./views/module.js";
import { overviewPage } from "./views/overview.js";
import { chooseFiles, upload } from "./views/upload.js";

const STATUSES = { connected: "Connected", locked: "Needs a key", unreachable: "Not answering" };

const main = document.querySelector("main");

const showStatus = whenChanged((status) => {
  Object.assign(document.getElementById("connection"), { className: status, textContent: STATUSES[status] });
});

const showList = whenChanged((current, modules) => {
  const item = ({ handle, format, isClone }) => {
    const attributes = { href: linkTo(handle), title: handle, "aria-current": handle === current && "page" };
    return el("li", el("a", attributes, el("span.name", handle), el("span.format", isClone ? "clone" : format)));
  };
  fill(document.getElementById("modules"), modules.map(item));
  document.getElementById("overview").ariaCurrent = current === null ? "page" : null;
});

const showPage = whenChanged((shutAs, { handle, method }, module) => {
  document.title = handle ? `${handle} · torchless` : "torchless";
  if (shutAs) fill(main, shutPage());
  else if (handle === null) fill(main, overviewPage());
  else fill(main, module ? modulePage(module, method) : unlistedPage(handle));
});

/** What stays the same while a program is loaded. `stateful` does not: a call can show that a .ptl has state. */
function lasting(module) {
  const { handle, label, format, methods, warm_up } = module;
  return { handle, label, format, methods, isClone: isClone(module), failedWarmUp: warm_up?.ok === false };
}

function update() {
  const { status } = server;
  const modules = server.modules.map(lasting);
  if (status === "connecting") return;
  const place = currentPlace();
  // A page that is open outlasts an outage, with whatever was typed into it.
  const isShut = status === "locked" || (status === "unreachable" && !modules.length);
  const module = modules.find(({ handle }) => handle === place.handle);
  showStatus(status);
  showList(place.handle, modules);
  showPage(isShut && status, place, module);
}

function shutPage() {
  if (server.status !== "locked") return empty("The server is not answering", problem(server.error));
  const enter = button("Enter a key", () => refresh({ quiet: false }), { class: "primary" });
  return empty("This server needs a key", el("p", "It is the one that was given as --api-key or --admin-key."), enter);
}

function unlistedPage(handle) {
  const page = empty("Looking for the module…");
  const back = el("a", { href: "#" }, "Go to the overview");
  lookUp(handle).catch((error) =>
    page.replaceWith(empty("This module is not available", el("p", error.message), back)),
  );
  return page;
}

/** An array or a picture goes to the input under it, or else to the first. Anything else is a program to load. */
function onDrop(event) {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (files[0].type.startsWith("image/") || files[0].name.endsWith(".npy")) {
    const field = event.target.closest(".tensor-field") ?? main.querySelector(".tensor-field");
    if (field) field.dispatchEvent(new CustomEvent("file", { detail: files[0] }));
    else toast("Open a method that takes a tensor, then drop this on its input");
  } else {
    upload(files);
  }
}

addEventListener("drop", onDrop);
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dropping"));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("hashchange", () => {
  update();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
document.getElementById("load").addEventListener("click", chooseFiles);
document.getElementById("change-key").addEventListener("click", async () => {
  if (await askForKey("Requests will carry this key. Leave it empty to forget the present one.")) refresh();
});
server.addEventListener("update", update);
keepFresh();
