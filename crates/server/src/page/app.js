// The chat page. A turn is a question with its answer: {question, reasoning, answer, note, error}.

import { render } from "./markdown.js";

const $ = (id) => document.getElementById(id);
const NUMBERS = ["temperature", "top_p", "max_tokens"];
/** Within so many pixels of the end, the conversation follows the answer. */
const FOLLOW_PIXELS = 48;

/** Storage may be full or forbidden; the page then works without it. */
function stored(area, name, value) {
  try {
    if (value === undefined) return JSON.parse(window[area].getItem(`lowbeam.${name}`));
    window[area].setItem(`lowbeam.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(error);
  }
}

let settings = { ...stored("localStorage", "settings"), key: stored("sessionStorage", "key") ?? "" };
let turns = stored("sessionStorage", "turns") ?? [];
/** Stops the answer that is being written, if there is one. */
let running = null;

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (settings.key) headers.Authorization = `Bearer ${settings.key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The server needs its API key. Enter it in the settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** The JSON of each server-sent event. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function loadModels() {
  try {
    const { data } = await (await request("v1/models")).json();
    const chosen = $("model").value;
    $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    Object.assign($("model"), { hidden: false, disabled: data.length < 2 });
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

/** Questions that got no answer are left out, since some templates insist on turns. */
function body() {
  const messages = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const { question, answer } of turns.slice(0, -1).filter((turn) => turn.answer)) {
    messages.push({ role: "user", content: question }, { role: "assistant", content: answer });
  }
  messages.push({ role: "user", content: turns.at(-1).question });
  const numbers = NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  const stream = { stream: true, stream_options: { include_usage: true } };
  return JSON.stringify({ model: $("model").value || undefined, messages, ...Object.fromEntries(numbers), ...stream });
}

function addView() {
  return $("turns").appendChild($("turn").content.firstElementChild.cloneNode(true));
}

function show(view, turn) {
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  const part = (selector) => view.querySelector(selector);
  const setText = (selector, text) => {
    if (part(selector).textContent !== text) part(selector).textContent = text;
  };
  setText(".question", turn.question);
  setText("summary", view.ariaBusy === "true" && !turn.answer ? "Thinking…" : "Reasoning");
  setText(".error", turn.error);
  setText(".note", turn.note);
  part("details").hidden = !turn.reasoning;
  part("footer .copy").hidden = !turn.answer;
  render(part(".reasoning"), turn.reasoning);
  render(part(".answer"), turn.answer);
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (hadFocus) $(running ? "stop" : "question").focus();
}

/** The speed counts from the first token, so reading the prompt is no part of it. */
function describe(tokens, milliseconds) {
  const rate = (1000 * (tokens - 1)) / milliseconds;
  const speed = tokens > 1 && milliseconds > 0 ? ` · ${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s` : "";
  return `${tokens} ${tokens === 1 ? "token" : "tokens"}${speed}`;
}

async function ask(question) {
  const turn = { question, reasoning: "", answer: "", note: "", error: "" };
  const [view, controller] = [addView(), new AbortController()];
  turns.push(turn);
  view.ariaBusy = "true";
  setRunning(controller);
  show(view, turn);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  $("announcer").textContent = "Answering";
  let [began, frame, isCut] = [null, 0, false];
  try {
    const response = await request("v1/chat/completions", { method: "POST", body: body(), signal: controller.signal });
    if ($("problem").textContent) loadModels();
    for await (const { choices, usage } of events(response)) {
      const { delta, finish_reason: finish } = choices?.[0] ?? {};
      turn.reasoning += delta?.reasoning_content ?? "";
      turn.answer += delta?.content ?? "";
      if (turn.reasoning || turn.answer) began ??= performance.now();
      isCut ||= finish === "length";
      if (usage) turn.note = describe(usage.completion_tokens, began === null ? 0 : performance.now() - began);
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        show(view, turn);
      });
    }
    if (isCut) turn.note += " · cut off at the token limit";
  } catch (error) {
    if (controller.signal.aborted) turn.note = "Stopped";
    else turn.error = error.message;
  }
  cancelAnimationFrame(frame);
  controller.abort();
  view.ariaBusy = "false";
  show(view, turn);
  setRunning(null);
  $("announcer").textContent = view.isConnected ? `${view.querySelector(".answer").innerText} ${turn.note}` : "";
  stored("sessionStorage", "turns", turns);
}

async function copy(button, text) {
  // Over plain HTTP, other machines' browsers offer only the older way.
  const oldWay = () => {
    const fill = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
    document.addEventListener("copy", fill, { once: true });
    return document.execCommand("copy");
  };
  const isDone = await (navigator.clipboard?.writeText(text).then(() => true, oldWay) ?? oldWay());
  button.textContent = isDone ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function fitQuestion() {
  $("question").style.height = "auto";
  $("question").style.height = `${$("question").scrollHeight}px`;
}

$("question").addEventListener("input", fitQuestion);
$("question").addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter breaks the line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("question").value;
  if (running || !question.trim()) return;
  $("question").value = "";
  fitQuestion();
  ask(question);
});
$("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !$("dialog").open) running?.abort();
});
$("new").addEventListener("click", () => {
  running?.abort();
  turns = [];
  stored("sessionStorage", "turns", turns);
  $("turns").replaceChildren();
  $("question").focus();
});
$("turns").addEventListener("click", ({ target }) => {
  const view = target.closest("article");
  if (target.matches(".copy")) {
    const code = target.closest("figure")?.querySelector("code").textContent;
    copy(target, code ?? turns[[...$("turns").children].indexOf(view)].answer);
  } else if (target.matches(".again") && !running) {
    view.remove();
    ask(turns.pop().question);
    $("stop").focus();
  }
});

$("open").addEventListener("click", () => {
  for (const field of $("settings").querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  $("dialog").showModal();
});
$("cancel").addEventListener("click", () => $("dialog").close());
$("settings").addEventListener("submit", (event) => {
  event.preventDefault();
  const { key, ...lasting } = Object.fromEntries(new FormData($("settings")));
  settings = { ...lasting, key: key.trim() };
  stored("localStorage", "settings", lasting);
  stored("sessionStorage", "key", settings.key);
  $("dialog").close();
  loadModels();
});
// Skills come and go while the server runs.
addEventListener("focus", () => $("model").hidden || loadModels());
addEventListener("pagehide", () => stored("sessionStorage", "turns", turns));

for (const turn of turns) show(addView(), turn);
$("scroller").scrollTop = $("scroller").scrollHeight;
loadModels();
