// The frame around every page: the list of modules, navigation and dropped files.

import { button, el, empty, fill, problem, toast } from "./dom.js";
import { askForKey } from "./key.js";
import { currentPlace, linkTo } from "./route.js";
import { keepFresh, refresh, server } from "./server.js";
import { modulePage } from "./views/module.js";
import { overviewPage } from "./views/overview.js";
import { chooseFiles, upload } from "./views/upload.js";

const STATUSES = { connected: "Connected", locked: "Needs a key", unreachable: "Not answering" };

const main = document.querySelector("main");
const drawn = {};

/** Redraws a part only when what it shows has changed, so that polling disturbs neither typing nor focus. */
function redraw(part, facts, draw) {
  if (drawn[part] === JSON.stringify(facts)) return;
  drawn[part] = JSON.stringify(facts);
  draw();
}

function update() {
  if (server.status === "connecting") return;
  const { handle, method } = currentPlace();
  const module = server.modules.find((each) => each.handle === handle);
  const isShut = server.status !== "connected" && !server.modules.length;
  redraw("status", server.status, drawStatus);
  redraw("list", [handle, server.modules.map((each) => [each.handle, each.format])], () => drawList(handle));
  redraw("page", [isShut && server.status, handle, method, module?.format, module?.methods], () => {
    document.title = handle ? `${handle} · torchless` : "torchless";
    if (isShut) fill(main, shutPage());
    else if (handle === null) fill(main, overviewPage());
    else fill(main, module ? modulePage(module, method) : missingPage(handle));
  });
}

function drawStatus() {
  Object.assign(document.getElementById("connection"), {
    className: server.status,
    textContent: STATUSES[server.status],
  });
}

function drawList(current) {
  const item = ({ handle, format }) => {
    const attributes = { href: linkTo(handle), title: handle, "aria-current": handle === current && "page" };
    return el("li", el("a", attributes, el("span.name", handle), el("span.format", format)));
  };
  const items = server.modules.length ? server.modules.map(item) : el("li.hint", "None");
  fill(document.getElementById("modules"), items);
  document.getElementById("overview").ariaCurrent = current === null ? "page" : null;
}

function shutPage() {
  if (server.status !== "locked") return empty("The server is not answering", problem(server.error));
  const enter = button("Enter a key", () => refresh({ quiet: false }), { class: "primary" });
  return empty("This server needs a key", el("p", "It is the one that was given as --api-key or --admin-key."), enter);
}

function missingPage(handle) {
  const reasons = el("p", "It may still be loading, or have been unloaded. A clone expires when it is idle.");
  return empty(`No module has the handle “${handle}”`, reasons, el("a", { href: "#" }, "Go to the overview"));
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
