// The reasoning switch. It is shown for models whose chat template takes `enable_thinking`.

import { requestJson } from "./api.js";
import { byId, onRedraw, redraw } from "./dom.js";
import { chosenModel, statusOf } from "./models.js";
import { recall, remember } from "./preferences.js";

/** Whether each model reasons by default, by its name. It is null if the switch does nothing, or that is not known. */
const defaults = new Map();

/** The fields that carry the switch in a request. There are none until the user has touched it. */
export function reasoningFields(isOn = recall("reasoning")) {
  return isOn === null ? {} : { chat_template_kwargs: { enable_thinking: isOn } };
}

/** Compares the prompts that the model gets with the switch untouched, on and off. */
async function probe(model) {
  const promptWith = async (isOn) => {
    const messages = [{ role: "user", content: "Hello" }];
    const { tokens } = await requestJson("tokenize", { model, messages, ...reasoningFields(isOn) });
    return tokens.join();
  };
  defaults.set(model, null);
  try {
    const [untouched, on, off] = await Promise.all([null, true, false].map(promptWith));
    if (on !== off) defaults.set(model, untouched !== off);
    redraw();
  } catch (error) {
    // A 400 means that the model cannot chat. After any other failure, the next redraw asks again.
    if (error.status !== 400) defaults.delete(model);
  }
}

onRedraw(() => {
  const model = chosenModel();
  if (!defaults.has(model) && statusOf(model) === "loaded") probe(model);
  const byDefault = defaults.get(model) ?? null;
  byId("reasoning").hidden = byDefault === null;
  byId("reasoning").ariaChecked = String(recall("reasoning") ?? byDefault ?? false);
});

byId("reasoning").addEventListener("click", () => {
  remember("reasoning", byId("reasoning").ariaChecked !== "true");
  redraw();
});
