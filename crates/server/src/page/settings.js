// The settings and their dialog. All tabs share them, except the API key, which is forgotten with its tab.

import { byId } from "./dom.js";
import { refreshModels } from "./models.js";
import { load, save } from "./preferences.js";

/** The settings that go into a request as numbers. Their fields in the form have the same names. */
const NUMERIC_SETTINGS = ["temperature", "top_p", "max_tokens"];

const dialog = byId("settings-dialog");
const form = byId("settings");
const fields = [...form.querySelectorAll("[name]")];

/** The values of the form, as strings. They are read at each use, since another tab may have changed them. */
function loadSettings() {
  return { ...load("localStorage", "settings"), key: load("sessionStorage", "key") };
}

export function systemPrompt() {
  const { system } = loadSettings();
  return system?.trim() ? system : "";
}

/** The fields of a request for the sampling settings that the user has filled in. */
export function samplingFields() {
  const settings = loadSettings();
  const given = NUMERIC_SETTINGS.filter((name) => settings[name]);
  return Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
}

/** A field's `defaultValue` is the stored value that it was filled with. */
function isEdited(field) {
  return field.value !== field.defaultValue;
}

function fill(someFields) {
  const settings = loadSettings();
  for (const field of someFields) {
    field.value = settings[field.name] ?? "";
    field.defaultValue = field.value;
  }
}

byId("open-settings").addEventListener("click", () => {
  fill(fields);
  byId("key-problem").textContent = "";
  dialog.showModal();
});
addEventListener("storage", () => fill(fields.filter((field) => !isEdited(field))));

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  // Only the edited fields are written, so what another tab has saved meanwhile stays.
  const edits = Object.fromEntries(fields.filter(isEdited).map(({ name, value }) => [name, value]));
  const { key, ...shared } = { ...loadSettings(), ...edits };
  save("localStorage", "settings", shared);
  save("sessionStorage", "key", key?.trim() || null);
  fill(fields);

  const failure = await refreshModels();
  if (failure?.status !== 401 || !key) return dialog.close();
  byId("key-problem").textContent = failure.message;
  form.elements.key.focus();
});
