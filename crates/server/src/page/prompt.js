// Makes the request for a turn's answer, with as much of the thread as the model's context has room for.

import { requestJson } from "./api.js";
import { fullQuestion, imagesOf } from "./conversation.js";
import { counted } from "./dom.js";
import { reasoningFields } from "./reasoning.js";
import { samplingFields, systemPrompt } from "./settings.js";

/** The answer is left this share of the context, or its limit of tokens if that is less. */
const ANSWER_SHARE = 1 / 4;
/**
 * When turns must go, the prompt is cut to this share of its room. The next few prompts then begin alike, and the
 * server finds them in its prefix cache.
 */
const CUT_SHARE = 3 / 4;
/** A request may have 4,096 messages. */
const MAX_TURNS = 2000;

/** The question alone is more than the model can read. */
export class TooLongError extends Error {
  constructor(reason) {
    super(`${reason} It is left out of the conversation. Shorten it, or serve the model with a larger --context.`);
  }
}

/** The last turn is the one to be answered. */
function messagesOf(turns) {
  const messages = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  let asked = [];
  for (const turn of turns) {
    // A question that got no answer joins the next, since some chat templates insist that the roles alternate.
    asked.push(turn);
    if (!turn.answer || turn === turns.at(-1)) continue;
    messages.push(userMessage(asked), { role: "assistant", content: turn.answer });
    asked = [];
  }
  return [...messages, userMessage(asked)];
}

/** One message with the images of these turns, and then their questions. */
function userMessage(turns) {
  const text = turns.map(fullQuestion).join("\n\n");
  const images = turns.flatMap(imagesOf).map(({ image }) => ({ type: "image_url", image_url: { url: image } }));
  return { role: "user", content: images.length > 0 ? [...images, { type: "text", text }] : text };
}

/** The least index up to `last` for which `holds`, which is taken to hold for `last` and to stay true once it is. */
async function bisect(first, last, holds) {
  while (first < last) {
    const middle = Math.floor((first + last) / 2);
    if (await holds(middle)) last = middle;
    else first = middle + 1;
  }
  return last;
}

/**
 * Resolves to the `body` of the request for the last turn of `thread`. If earlier turns are left out, `leftOut` counts
 * them and `firstSent` is the id of the turn after them.
 */
export async function buildRequest(thread, model, signal) {
  const turns = thread.filter((turn) => !turn.isTooLong);
  const last = turns.length - 1;
  const sampling = samplingFields();
  const promptFrom = (index) => ({ model, messages: messagesOf(turns.slice(index)), ...reasoningFields() });
  const measureFrom = (index) =>
    requestJson("tokenize", promptFrom(index), signal).catch((error) => {
      if (error.status !== 413) throw error;
      return { count: Infinity };
    });

  const { count, max_model_len: context } = await measureFrom(last);
  if (count === Infinity) throw new TooLongError("This message is larger than the server takes.");
  if (count >= context) {
    const subject = systemPrompt() ? "With the system prompt, this message" : "This message";
    throw new TooLongError(`${subject} has ${counted(count, "token")}, and the context ${counted(context, "token")}.`);
  }

  const room = context - Math.min(context * ANSWER_SHARE, sampling.max_tokens ?? Infinity);
  const fitsFrom = async (index, tokens) => index === last || (await measureFrom(index)).count <= tokens;
  let first = Math.max(0, turns.length - MAX_TURNS);
  if (!(await fitsFrom(first, room))) {
    const previous = turns.findIndex(({ id }) => id === turns.at(-2).firstSent);
    const staysAsItWas = previous > first && (await fitsFrom(previous, room));
    first = staysAsItWas ? previous : await bisect(first + 1, last, (index) => fitsFrom(index, room * CUT_SHARE));
    // The question most likely refers to the turn before it, so that is not given up for the sake of the cache.
    if (first === last && (await fitsFrom(last - 1, room))) first = last - 1;
  }
  const body = { ...promptFrom(first), ...sampling, stream: true, stream_options: { include_usage: true } };
  return { body, leftOut: first, firstSent: first > 0 ? turns[first].id : "" };
}
