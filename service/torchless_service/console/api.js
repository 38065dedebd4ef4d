// The server's routes. A module is `{ handle, pin }`, where `pin` is a version to insist on, if there is one.

import { exchange, textOf } from "./http.js";
import { parse } from "./json.js";
import { askForKey, currentKey } from "./key.js";
import { HEADER_LENGTH, decodeOutputs, encodeInputs } from "./tensors/wire.js";

export function route({ pin }, ...segments) {
  return segments.map(encodeURIComponent).join("/") + (pin ? `?version=${encodeURIComponent(pin)}` : "");
}

export const modulePath = (module, ...rest) => route(module, "v1", "modules", module.handle, ...rest);
export const methodPath = (module, method, ...rest) => modulePath(module, "methods", method, ...rest);

export const text = async (verb, path, options) => textOf(await send(verb, path, options));
export const json = async (verb, path, options) => parse(await text(verb, path, options));

/** The options of a request whose body is a call's inputs. Tensors travel as bytes, which is exact for every dtype. */
export function withInputs(inputs, signal) {
  const { parts, headerLength } = encodeInputs(inputs);
  return { body: new Blob(parts), headers: { [HEADER_LENGTH]: headerLength }, signal };
}

export async function call(module, method, inputs, signal) {
  const options = withInputs(inputs, signal);
  options.headers.Accept = "application/octet-stream";
  const request = await send("POST", methodPath(module, method, "execute"), options);
  const outputs = decodeOutputs(request.response, Number(request.getResponseHeader(HEADER_LENGTH)));
  return { outputs, request };
}

/** If the key is refused, it asks for another and tries again, unless the request is `quiet`. */
export async function send(verb, path, options = {}) {
  for (;;) {
    try {
      return await exchange(verb, path, { ...options, key: currentKey() });
    } catch (error) {
      if (error.status !== 401 || options.quiet) throw error;
      if (!(await askForKey("The server needs another key."))) throw error;
    }
  }
}
