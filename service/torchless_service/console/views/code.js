// The form's call as curl or Python, ready to copy.

import { button, card, download, el, fill, switcher, toast } from "../dom.js";
import { currentKey } from "../key.js";

let preferred = "curl";

/** `describe` gives the call, or throws if the form has a fault. `languages` has a function that spells it, by name. */
export function codeCard(languages, describe) {
  let language = preferred in languages ? preferred : "curl";
  const [listing, notes, copier] = [el("pre.wraps", { tabindex: 0 }), el("div.actions"), button("Copy", copy)];

  function update() {
    try {
      const needsKey = Boolean(currentKey());
      const { code, files } = languages[language]({ ...describe(), needsKey });
      const savers = Object.entries(files).map(([name, parts]) => button(`Save ${name}`, () => download(name, parts)));
      fill(listing, code);
      fill(
        notes,
        savers,
        savers.length > 0 && el("span.hint", "Large tensors are read from files."),
        needsKey && el("span.hint", "Set TORCHLESS_API_KEY to your key."),
      );
      listing.hidden = copier.disabled = false;
    } catch {
      fill(notes, el("span.hint", "The code appears once every input is valid."));
      listing.hidden = copier.disabled = true;
    }
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(listing.textContent);
      toast("Copied");
    } catch {
      // Browsers keep the clipboard from pages that came over plain HTTP.
      getSelection().selectAllChildren(listing);
      toast("It is selected: press Ctrl+C to copy");
    }
  }

  const names = Object.keys(languages);
  const choose = (name) => {
    language = name;
    if (names.length > 1) preferred = name;
    update();
  };
  const tools = [switcher("Language", names, choose, language), copier];
  return { element: card("Call it from code", tools, listing, notes), update };
}
