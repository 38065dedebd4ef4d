// One exchange with the server that the console came from.

import { parse } from "./json.js";

/** It follows the script's address, so a path prefix is kept. */
export const ROOT = new URL("..", import.meta.url).href;

export const cancellation = () => new DOMException("It was cancelled", "AbortError");
export const isCancellation = (error) => error.name === "AbortError";

export function textOf({ response }) {
  return typeof response === "string" ? response : new TextDecoder().decode(response);
}

/**
 * Gives the finished request, with its `seconds`. A refusal is an error with a `status` and a `code`.
 * `ontext` gets all the text so far, whenever more arrives. This is not `fetch`, which has no upload progress.
 */
export function exchange(verb, path, { key, body, headers = {}, signal, onprogress, ontext } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const started = performance.now();
    request.open(verb, ROOT + path);
    request.responseType = ontext ? "text" : "arraybuffer";
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onprogress) request.upload.onprogress = onprogress;
    if (ontext) request.onprogress = () => request.status < 300 && ontext(request.response);
    signal?.addEventListener("abort", () => request.abort());
    request.onload = () => {
      request.seconds = (performance.now() - started) / 1000;
      if (request.status < 300) resolve(request);
      else reject(refusal(request));
    };
    request.onerror = () => reject(failure("The server did not answer. Is it still running?", 0));
    request.onabort = () => reject(signal?.reason ?? cancellation());
    request.send(body);
  });
}

const failure = (message, status, code) => Object.assign(new Error(message), { status, code });

/** The routes of OpenAI, Cohere and TorchServe each have an error of their own shape. A proxy's is a page. */
function refusal(request) {
  const isJson = request.getResponseHeader("Content-Type")?.startsWith("application/json");
  const content = isJson ? parse(textOf(request)) : {};
  const { error, message = error, code } = content.error?.message ? content.error : content;
  const fallback = `The answer was ${request.status} ${request.statusText}`;
  return failure(message ?? fallback, request.status, typeof code === "string" ? code : undefined);
}
