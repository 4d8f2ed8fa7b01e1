// The chat page. It streams answers from /v1/chat/completions, and keeps the conversation for as long as the tab lives.
//
// A turn is a question with its answer: {question, reasoning, answer, note, error}, all strings. Each turn has a view,
// which is a copy of the template #turn in index.html.

import { render } from "./markdown.js";

/** The settings that go into a request as numbers. Their fields in the form have the same names. */
const NUMERIC_SETTINGS = ["temperature", "top_p", "max_tokens"];
/** Within so many pixels of the end, the conversation scrolls along with the answer. */
const FOLLOW_PIXELS = 48;
/** How long a button says that it has copied. */
const COPIED_MILLISECONDS = 1500;

const byId = (id) => document.getElementById(id);

// State

/** `area` is "localStorage" or "sessionStorage". Storage may be forbidden, and the page then works without it. */
function load(area, name) {
  try {
    return JSON.parse(window[area].getItem(`lowbeam.${name}`));
  } catch (error) {
    console.warn(error);
    return null;
  }
}

/** Does nothing if the storage is full or forbidden. */
function save(area, name, value) {
  try {
    window[area].setItem(`lowbeam.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(error);
  }
}

/** The values of the settings form, as strings. Only the API key is forgotten with the tab. */
let settings = { ...load("localStorage", "settings"), key: load("sessionStorage", "key") ?? "" };
let turns = load("sessionStorage", "turns") ?? [];
/** The AbortController of the answer that is being written, if there is one. */
let currentAnswer = null;

function saveTurns() {
  save("sessionStorage", "turns", turns);
}

// The server

/** A fetch with the API key. Any failure throws an Error whose message is fit to show. */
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

/** Yields the JSON of each server-sent event. It throws on an error event, or if the stream ends too soon. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer was complete.");
    const lines = (incompleteLine + value).split("\n");
    incompleteLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length);
      if (data.trim() === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** Fills the picker with the model and its skills, and keeps the user's choice. */
async function loadModels() {
  try {
    const response = await request("v1/models");
    const { data: models } = await response.json();
    const picker = byId("model");
    const chosen = picker.value;
    picker.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    picker.hidden = false;
    picker.disabled = models.length < 2;
    byId("problem").textContent = "";
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

/** The request for the last turn's answer. */
function chatRequestBody() {
  const messages = [];
  if (settings.system?.trim()) messages.push({ role: "system", content: settings.system });
  for (const { question, answer } of turns.slice(0, -1)) {
    // Questions that got no answer are left out, since some chat templates insist that the roles alternate.
    if (answer) messages.push({ role: "user", content: question }, { role: "assistant", content: answer });
  }
  messages.push({ role: "user", content: turns.at(-1).question });

  const model = byId("model").value || undefined;
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  for (const name of NUMERIC_SETTINGS) {
    if (settings[name]) body[name] = Number(settings[name]);
  }
  return JSON.stringify(body);
}

// Showing the conversation

/** Appends an empty view of a turn, and returns it. */
function addView() {
  return byId("turns").appendChild(byId("turn").content.firstElementChild.cloneNode(true));
}

function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

/** Brings a view up to date. What has not changed is left alone, so that a selection in it survives. */
function showTurn(view, turn) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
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
  if (wasAtEnd) scrollToEnd();
}

/** Swaps the Send and Stop buttons, and moves the focus off the one that is hidden. */
function setCurrentAnswer(controller) {
  currentAnswer = controller;
  const buttonHadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (buttonHadFocus) byId(controller ? "stop" : "question").focus();
}

/** The note under an answer. `milliseconds` count from the first token, so the speed leaves out the prefill. */
function describeSpeed(tokens, milliseconds) {
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  if (tokens <= 1 || milliseconds <= 0) return count;
  const rate = (1000 * (tokens - 1)) / milliseconds;
  return `${count} · ${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`;
}

// Actions

/** Streams the last turn's answer into it, and calls `onChange` after each event. */
async function streamAnswer(turn, signal, onChange) {
  const response = await request("v1/chat/completions", { method: "POST", body: chatRequestBody(), signal });
  // The server has answered, so an earlier problem with it may be over.
  if (byId("problem").textContent) loadModels();
  let firstTokenTime = null;
  let isCutShort = false;
  for await (const { choices, usage } of readEvents(response)) {
    const choice = choices?.[0];
    turn.reasoning += choice?.delta?.reasoning_content ?? "";
    turn.answer += choice?.delta?.content ?? "";
    if (turn.reasoning || turn.answer) firstTokenTime ??= performance.now();
    if (choice?.finish_reason === "length") isCutShort = true;
    if (usage) {
      const milliseconds = firstTokenTime === null ? 0 : performance.now() - firstTokenTime;
      turn.note = describeSpeed(usage.completion_tokens, milliseconds);
    }
    onChange();
  }
  if (isCutShort) turn.note += " · cut off at the token limit";
}

/** Adds a turn, and shows its answer as it comes. */
async function ask(question) {
  const turn = { question, reasoning: "", answer: "", note: "", error: "" };
  const view = addView();
  const controller = new AbortController();
  turns.push(turn);
  view.ariaBusy = "true";
  setCurrentAnswer(controller);
  showTurn(view, turn);
  scrollToEnd();
  byId("announcer").textContent = "Answering";

  // Events may come faster than the screen refreshes, so the view is updated at most once a frame.
  let pendingFrame = null;
  const showSoon = () => {
    pendingFrame ??= requestAnimationFrame(() => {
      pendingFrame = null;
      showTurn(view, turn);
    });
  };
  try {
    await streamAnswer(turn, controller.signal, showSoon);
  } catch (error) {
    if (controller.signal.aborted) turn.note = "Stopped";
    else turn.error = error.message;
  }
  if (pendingFrame !== null) cancelAnimationFrame(pendingFrame);
  // After an error the connection may still be open, and the server still at work.
  controller.abort();

  view.ariaBusy = "false";
  showTurn(view, turn);
  setCurrentAnswer(null);
  // "New chat" may have removed the view meanwhile.
  byId("announcer").textContent = view.isConnected ? `${view.querySelector(".answer").innerText} ${turn.note}` : "";
  saveTurns();
}

/** Returns whether it worked. */
async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, other machines' browsers offer only this older way.
    const fillClipboard = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fillClipboard, { once: true });
    return document.execCommand("copy");
  }
}

async function copy(button, text) {
  button.textContent = (await writeClipboard(text)) ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
}

/** Makes the message box as tall as its text. */
function resizeQuestionBox() {
  const box = byId("question");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

// Event listeners

byId("question").addEventListener("input", resizeQuestionBox);
byId("question").addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter breaks the line.
  const isTouch = matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value;
  if (currentAnswer || !question.trim()) return;
  byId("question").value = "";
  resizeQuestionBox();
  ask(question);
});
byId("stop").addEventListener("click", () => currentAnswer?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("dialog").open) currentAnswer?.abort();
});
byId("new").addEventListener("click", () => {
  currentAnswer?.abort();
  turns = [];
  saveTurns();
  byId("turns").replaceChildren();
  byId("question").focus();
});
byId("turns").addEventListener("click", ({ target }) => {
  const view = target.closest("article");
  if (target.matches(".copy")) {
    // The button belongs either to a block of code or to the whole answer.
    const code = target.closest("figure")?.querySelector("code").textContent;
    const index = [...byId("turns").children].indexOf(view);
    copy(target, code ?? turns[index].answer);
  } else if (target.matches(".again") && !currentAnswer) {
    // The style sheet shows this button only on the last turn.
    view.remove();
    ask(turns.pop().question);
    byId("stop").focus();
  }
});

byId("open").addEventListener("click", () => {
  for (const field of byId("settings").querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  byId("dialog").showModal();
});
byId("cancel").addEventListener("click", () => byId("dialog").close());
byId("settings").addEventListener("submit", (event) => {
  event.preventDefault();
  const { key, ...lastingSettings } = Object.fromEntries(new FormData(byId("settings")));
  settings = { ...lastingSettings, key: key.trim() };
  save("localStorage", "settings", lastingSettings);
  save("sessionStorage", "key", settings.key);
  byId("dialog").close();
  loadModels();
});
// Skills come and go while the server runs.
addEventListener("focus", () => {
  if (!byId("model").hidden) loadModels();
});
addEventListener("pagehide", saveTurns);

// Start

for (const turn of turns) showTurn(addView(), turn);
scrollToEnd();
loadModels();
