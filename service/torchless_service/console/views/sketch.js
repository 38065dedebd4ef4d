// A pad to draw strokes on, beside the picture that the program will get.

import { button, el, fill } from "../dom.js";
import { drawInk } from "../tensors/ink.js";

const SIDE = 288;

/** `{ element, show(tensor) }`. `ondraw` gets the pad's canvas after each stroke. */
export function sketchPad(style, ondraw) {
  const pad = el("canvas.pad", { width: SIDE, height: SIDE, role: "img", "aria-label": "Drawing pad" });
  const pen = Object.assign(pad.getContext("2d"), { lineWidth: SIDE / 11, lineCap: "round", lineJoin: "round" });
  const preview = el("div.preview");

  function lineTo({ offsetX, offsetY }) {
    const zoom = SIDE / pad.clientWidth;
    pen.lineTo(zoom * offsetX, zoom * offsetY);
    pen.stroke();
  }

  function wipe() {
    pen.clearRect(0, 0, SIDE, SIDE);
    ondraw(pad);
  }

  function show(tensor) {
    const canvas = drawInk(tensor, style);
    fill(preview, canvas && Object.assign(canvas, { role: "img", ariaLabel: "The input as a picture" }));
  }

  pad.addEventListener("pointerdown", (event) => {
    pad.setPointerCapture(event.pointerId);
    pen.beginPath();
    lineTo(event);
    lineTo(event); // a line needs two points, even to be a dot
  });
  pad.addEventListener("pointermove", (event) => pad.hasPointerCapture(event.pointerId) && lineTo(event));
  pad.addEventListener("lostpointercapture", () => ondraw(pad));
  const hint = el("div.stack", el("p.hint", "Draw on the pad, or drop a picture."), el("div", button("Wipe", wipe)));
  return { element: el("div.picture.sketch", preview, pad, hint), show };
}
