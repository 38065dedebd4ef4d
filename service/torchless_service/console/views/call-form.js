// A form that makes a call which can be cancelled, and the card that shows its answer.

import { button, card, el, empty, fill, problem, whileBusy } from "../dom.js";
import { duration } from "../format.js";
import { isCancellation } from "../http.js";
import { stringify } from "../json.js";
import { moduleCalled } from "../server.js";

const MOST_KEPT = 32;

const keptViews = new Map();

/** The view that was made before for this key, with all that has been typed into it, or else a new one. */
export function kept(key, make) {
  const text = stringify(key);
  const view = keptViews.get(text) ?? make();
  keptViews.delete(text);
  keptViews.set(text, view);
  if (keptViews.size > MOST_KEPT) keptViews.delete(keptViews.keys().next().value);
  return view;
}

/**
 * `work(signal)` is awaited on each submit. `extras` lie beside the button, and `onerror` gets what `work` throws.
 * An `abandon` event ends the running call, and then calls its `detail`, if it has one.
 */
export function callForm({ verb, fields, extras, work, onerror }) {
  let stopper = null;
  let running = null;
  const run = el("button.primary", verb);
  const cancel = button("Cancel", () => stopper.abort(), { hidden: true });
  const shortcut = el("span.hint.shortcut", el("kbd", "Ctrl"), " ", el("kbd", "Enter"));
  const form = el("form.call", { novalidate: true }, fields, el("div.actions.run", run, cancel, shortcut, extras));

  async function submit() {
    stopper = new AbortController();
    const slow = setTimeout(() => (cancel.hidden = false), 200); // so that it does not flash on each quick call
    await work(stopper.signal).catch(onerror);
    clearTimeout(slow);
    if (document.activeElement === cancel) run.focus();
    cancel.hidden = true;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const focused = document.activeElement;
    focused.blur(); // a shape takes effect when its box is left
    focused.focus({ preventScroll: true });
    if (!run.ariaBusy) running = whileBusy(run, submit);
  });
  form.addEventListener("abandon", async ({ detail }) => {
    stopper?.abort();
    await running;
    detail?.();
  });
  return form;
}

/** Ends the running call of the form that holds the node, and then does what comes `next`. */
export function abandonCall(node, next) {
  node.dispatchEvent(new CustomEvent("abandon", { bubbles: true, detail: next }));
}

/** Outputs stay until the next call. They are marked once the inputs or the program are no longer theirs. */
export function resultsCard(module, title, placeholder) {
  const results = el("div.results", empty("No outputs yet", el("p", placeholder)));
  const timing = el("span.hint", { role: "status" });
  const staleness = el("p.warning", { hidden: true });
  let digest = module.digest;
  let hasOutputs = false;
  let changeSinceStart = null;

  function markStale(reason) {
    changeSinceStart = reason;
    fill(staleness, reason);
    staleness.hidden = !(hasOutputs && reason);
    results.classList.toggle("stale", !staleness.hidden);
  }

  function show(content, note, areOutputs) {
    hasOutputs = areOutputs;
    markStale(changeSinceStart);
    fill(results, content);
    fill(timing, note);
    timing.scrollIntoView({ block: "nearest" });
  }

  return {
    element: card(title, timing, staleness, results),
    /** `make` gives `{ view, request }`. A change that comes while it runs makes its outputs old at once. */
    async showCall(make) {
      changeSinceStart = null;
      const { view, request } = await make();
      show(view, request && noteOn(request, module.handle), true);
    },
    showError: (error) => show(isCancellation(error) ? empty("The call was cancelled") : problem(error), null, false),
    inputsChanged: () => markStale("The inputs have changed since these outputs were made."),
    programIs(current) {
      if (current !== digest) markStale("These outputs are from the program that was here before.");
      digest = current;
    },
  };
}

function noteOn(request, handle) {
  const version = moduleCalled(handle)?.versions.length > 1 && request.getResponseHeader("Torchless-Version");
  return `Round trip ${duration(request.seconds)}${version ? `, from version ${version}` : ""}`;
}
