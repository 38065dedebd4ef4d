// A conversation with a language model, streamed.

import * as api from "../../api.js";
import { button, card, el, fill, labelled, problem, stacked, switcher, textBox } from "../../dom.js";
import { duration, plural, rounded } from "../../format.js";
import { isCancellation } from "../../http.js";
import { parse, stringify } from "../../json.js";
import { taskAsCurl } from "../../snippets.js";
import { abandonCall, callForm } from "../call-form.js";
import { codeCard } from "../code.js";

const ADVICE = { context_length_exceeded: "Press New chat, or shorten the message." };

export function chatPanel(module) {
  let messages = [];
  let isChat = true;
  let digest = module.digest;
  const transcript = el("div.transcript", { role: "log", "aria-label": "Conversation" });
  const notices = el("div.stack");
  const draft = textBox("", 2);
  const temperature = el("input", { type: "number", min: 0, max: 2, step: 0.1, placeholder: "default" });
  const length = el("input", { type: "number", min: 1, value: 256 });

  function request() {
    const text = draft.value;
    const json = {
      model: module.handle,
      ...(isChat ? { messages: [...messages, { role: "user", content: text }] } : { prompt: text }),
      ...(temperature.value && { temperature: temperature.valueAsNumber }),
      ...(length.value && { max_tokens: length.valueAsNumber }),
    };
    return { path: api.route(module, "v1", ...(isChat ? ["chat"] : []), "completions"), json };
  }

  async function send(signal) {
    const text = draft.value;
    if (!text.trim()) return;
    const asked = request();
    const answer = el("p");
    const speed = el("p.hint", { role: "status" });
    const turn = el("div.turn", el("div.said.user", el("p", text)), el("div.said", answer, speed));
    const ontext = (more) => {
      answer.append(more);
      transcript.scrollTop = transcript.scrollHeight;
    };
    fill(notices);
    transcript.append(turn);
    draft.value = "";
    try {
      fill(speed, summaryOf(await stream(asked, signal, ontext)));
    } catch (error) {
      if (!isCancellation(error)) fill(notices, problem(error, ADVICE[error.code]));
      if (!answer.textContent) return takeBack(turn, text);
      fill(speed, "It was cut short.");
    }
    ontext("");
    messages.push({ role: "user", content: text }, { role: "assistant", content: answer.textContent });
    code.update();
  }

  function takeBack(turn, text) {
    turn.remove();
    draft.value = [text, draft.value].filter(Boolean).join("\n");
  }

  function restart() {
    messages = [];
    fill(transcript);
    fill(notices);
    code.update();
  }

  function programIs(current) {
    if (current !== digest && messages.length) transcript.append(el("p.warning", "The program was replaced here."));
    digest = current;
  }

  const code = codeCard({ curl: taskAsCurl }, request);
  const settings = el("div.options", labelled("Temperature", temperature), labelled("Most tokens", length));
  const fields = [transcript, notices, stacked("Message", draft), settings];
  const form = callForm({ verb: "Send", fields, work: send });
  const modes = switcher("Mode", ["Chat", "Continue a text"], (name) => {
    isChat = name === "Chat";
    code.update();
  });
  form.addEventListener("input", code.update);
  draft.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  return {
    element: [card("Chat", [modes, button("New chat", () => abandonCall(form, restart))], form), code.element],
    programIs,
  };
}

/** Gives the answer's `usage` and `finish_reason`, and the seconds until its first event and its last. */
async function stream({ path, json }, signal, ontext) {
  const started = performance.now();
  const outcome = {};
  let read = 0;

  function take(all) {
    const end = all.lastIndexOf("\n") + 1;
    const lines = all.slice(read, end).split("\n");
    read = end;
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const { error, usage, choices: [choice] = [] } = parse(line.slice("data: ".length));
      outcome.last = (performance.now() - started) / 1000;
      outcome.first ??= outcome.last;
      outcome.error ??= error;
      outcome.usage ??= usage;
      outcome.finish_reason ??= choice?.finish_reason;
      ontext(choice?.delta?.content ?? choice?.text ?? "");
    }
  }

  const body = stringify({ ...json, stream: true, stream_options: { include_usage: true } });
  take(await api.text("POST", path, { body, signal, ontext: take }));
  if (!outcome.usage) throw new Error(outcome.error?.message ?? "The answer broke off.");
  return outcome;
}

/** The rate leaves out the reading of the prompt, unless the whole answer arrived at once. */
function summaryOf({ usage: { completion_tokens: tokens }, finish_reason, first, last }) {
  const rate = tokens > 1 && last - first > 0.05 ? (tokens - 1) / (last - first) : tokens / last;
  const ending = finish_reason === "length" ? ". It stopped at the limit of tokens." : "";
  return `${plural(tokens, "token")}, ${rounded(rate)} tokens a second, the first after ${duration(first)}${ending}`;
}
