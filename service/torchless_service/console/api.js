// Requests to the server that the console came from.

import { parse } from "./json.js";
import { askForKey, currentKey } from "./key.js";
import { HEADER_LENGTH, decodeOutputs, encodeInputs } from "./tensors/wire.js";

/** It follows the script's address, so a path prefix is kept. */
export const ROOT = new URL("..", import.meta.url).href;

export const modulePath = (handle) => `v1/modules/${encodeURIComponent(handle)}`;
export const methodPath = (handle, method) => `${modulePath(handle)}/methods/${encodeURIComponent(method)}`;

const failure = (message, status, code) => Object.assign(new Error(message), { status, code });
const textOf = (request) => new TextDecoder().decode(request.response);

export const text = async (verb, path, options) => textOf(await send(verb, path, options));
export const json = async (verb, path, options) => parse(await text(verb, path, options));

/** Tensors travel as bytes both ways, which is exact for every dtype. */
export async function call(handle, method, inputs) {
  const { parts, headerLength } = encodeInputs(inputs);
  const headers = { [HEADER_LENGTH]: headerLength, Accept: "application/octet-stream" };
  const request = await send("POST", `${methodPath(handle, method)}/execute`, { body: new Blob(parts), headers });
  const outputs = decodeOutputs(request.response, Number(request.getResponseHeader(HEADER_LENGTH)));
  return { outputs, seconds: request.seconds };
}

/** A refusal that a key can lift asks for one and tries again, unless the request is `quiet`. Errors have a `status` and a `code`. */
async function send(verb, path, options = {}) {
  for (;;) {
    const request = await exchange(verb, path, options);
    if (request.status < 300) return request;
    const error = refusal(request);
    const reason = keyProblem(error);
    if (!reason || options.quiet || !(await askForKey(reason))) throw error;
  }
}

function keyProblem({ status, message }) {
  if (status !== 401 && status !== 403) return null;
  // Other 403s, such as for loading that is turned off, stand whatever the key.
  if (message.includes("need the admin key")) return "Loading and unloading need the admin key.";
  return status === 401 && (currentKey() ? "That key was refused." : "This server needs a key.");
}

// Not `fetch`, which cannot tell how much of an upload has been sent.
function exchange(verb, path, { body, headers = {}, signal, onprogress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const started = performance.now();
    request.open(verb, ROOT + path);
    request.responseType = "arraybuffer";
    if (currentKey()) request.setRequestHeader("Authorization", `Bearer ${currentKey()}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onprogress) request.upload.onprogress = onprogress;
    signal?.addEventListener("abort", () => request.abort());
    request.onload = () => resolve(Object.assign(request, { seconds: (performance.now() - started) / 1000 }));
    request.onerror = () => reject(failure("The server did not answer. Is it still running?", 0));
    request.onabort = () => reject(signal.reason);
    request.send(body);
  });
}

function refusal(request) {
  const isOurs = request.getResponseHeader("Content-Type")?.startsWith("application/json"); // else a proxy's page
  const { error, code } = isOurs ? parse(textOf(request)) : {};
  return failure(error ?? `The answer was ${request.status} ${request.statusText}`, request.status, code);
}
