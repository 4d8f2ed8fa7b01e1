// The model picker: what the server offers, which of it is chosen, and whether that is loaded.

import { requestJson } from "./api.js";
import { byId, onRedraw, redraw, setText } from "./dom.js";
import { openConversation } from "./navigation.js";
import { clearNotice, showNotice } from "./notices.js";
import { recall, remember } from "./preferences.js";
import { changeConversation } from "./store.js";

/** How often the list is read again while a model is loading, or while the server cannot be reached. */
const POLL_MILLISECONDS = 1000;
const RETRY_MILLISECONDS = 5000;
/** Arrow keys change the picker at each step, so a choice must last this long before its model is loaded. */
const SETTLE_MILLISECONDS = 500;
const STATUS_LABELS = { loaded: "Ready", loading: "Loading…", unloaded: "Not loaded" };

const picker = byId("model");
/** The status of each served model and skill, by its name. It is null until the server has answered. */
let statuses = null;
/** The names of those that take no images. */
let textOnlyNames = new Set();
/** The names whose loading this tab is waiting for. */
const awaited = new Set();
let pollTimer = null;
let loadTimer = null;
/** It gets a "restored" event whenever the server has sent its list. */
export const connection = new EventTarget();

/** Reads the server's list, and resolves to the error if that fails. */
export async function refreshModels() {
  let failure = null;
  try {
    const { data } = await requestJson("v1/models");
    const generators = data.filter(({ task }) => (task ?? "generate") === "generate");
    statuses = new Map(generators.map(({ id, status }) => [id, status?.value ?? "loaded"]));
    const textOnly = generators.filter(({ architecture }) => !architecture?.input_modalities.includes("image"));
    textOnlyNames = new Set(textOnly.map(({ id }) => id));
    clearNotice("server");
    connection.dispatchEvent(new Event("restored"));
  } catch (error) {
    failure = error;
    const enterKey = { label: "Enter the key", run: () => byId("open-settings").click() };
    showNotice("server", error.message, error.status === 401 ? enterKey : { label: "Try again", run: refreshModels });
  }
  clearTimeout(pollTimer);
  if (failure && !failure.status) pollTimer = setTimeout(refreshModels, RETRY_MILLISECONDS);
  if (!failure && [...statuses.values()].includes("loading")) pollTimer = setTimeout(refreshModels, POLL_MILLISECONDS);
  redraw();
  return failure;
}

/** It is "loaded", "loading" or "unloaded", or undefined for a name that is not served. */
export function statusOf(name) {
  return awaited.has(name) ? "loading" : statuses?.get(name);
}

export function readsOnlyText(name) {
  return textOnlyNames.has(name);
}

function defaultModel() {
  const names = [...(statuses?.keys() ?? [])];
  return names.find((name) => statuses.get(name) === "loaded") ?? names[0] ?? "";
}

/** A conversation keeps its model even if that is no longer served. A new chat takes another, and a notice says so. */
export function chosenModel(conversation = openConversation()) {
  const remembered = recall("model");
  const isAvailable = !statuses || statuses.has(remembered);
  return conversation?.model || (isAvailable && remembered) || defaultModel();
}

function chooseModel(name) {
  const conversation = openConversation();
  remember("model", name);
  if (conversation) changeConversation(conversation.id, (changed) => (changed.model = name));
  clearNotice("load");
  redraw();
}

/** Resolves once the model can answer. A server with one model answers to any name, so the name is checked here. */
export async function prepareModel(name, signal) {
  if (statuses.size === 0) throw new Error("The server has no models. Download one with `lowbeam pull`.");
  if (!statuses.has(name)) throw new Error(`The server does not offer “${name}”. Choose a model, and retry.`);
  if (statuses.get(name) === "loaded") return;
  awaited.add(name);
  clearNotice("load");
  redraw();
  try {
    await requestJson("models/load", { model: name }, signal);
  } finally {
    // Loading one model may have unloaded others.
    await refreshModels();
    awaited.delete(name);
    redraw();
  }
}

function paintOptions(chosen) {
  const names = [...new Set([...statuses.keys(), chosen])];
  if (names.length !== picker.length || names.some((name, index) => name !== picker[index].value)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  for (const option of picker) {
    const status = STATUS_LABELS[statusOf(option.value)] ?? "Not served";
    // The chosen model's status stands beside the picker.
    const isMarked = option.value !== chosen && statusOf(option.value) !== "unloaded" && names.length > 1;
    setText(option, isMarked ? `${option.value} · ${status}` : option.value);
  }
  if (picker.value !== chosen) picker.value = chosen;
  picker.disabled = names.length < 2;
}

function paintMissingModel(chosen) {
  const wanted = openConversation()?.model || recall("model");
  if (!wanted || statuses.has(wanted) || statuses.size === 0) return clearNotice("model");
  const other = defaultModel();
  const text = `The server no longer offers “${wanted}”${chosen === other ? `, so “${other}” will answer` : ""}.`;
  showNotice("model", text, { label: chosen === other ? "OK" : `Use ${other}`, run: () => chooseModel(other) });
}

onRedraw(() => {
  const chosen = chosenModel();
  byId("picker").hidden = !statuses || !chosen;
  if (byId("picker").hidden) return;
  paintOptions(chosen);
  paintMissingModel(chosen);
  byId("model-status").dataset.status = statusOf(chosen) ?? "missing";
  setText(byId("model-status"), STATUS_LABELS[statusOf(chosen)] ?? "Not served");
});

picker.addEventListener("change", () => {
  const name = picker.value;
  const showFailure = (error) => showNotice("load", `“${name}” could not be loaded: ${error.message}`);
  chooseModel(name);
  clearTimeout(loadTimer);
  loadTimer = setTimeout(() => prepareModel(name).catch(showFailure), SETTLE_MILLISECONDS);
});
// Skills come and go while the server runs, and idle models are unloaded.
addEventListener("focus", refreshModels);
