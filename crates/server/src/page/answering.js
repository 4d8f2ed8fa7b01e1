// Gets a turn's answer from the server. Each conversation may have one answer under way, open or not.

import { requestEvents } from "./api.js";
import { NO_ANSWER, changeTurn, findTurn, threadUpTo } from "./conversation.js";
import { counted, onRedraw, redraw } from "./dom.js";
import { chosenModel, prepareModel, refreshModels } from "./models.js";
import { TooLongError, buildRequest } from "./prompt.js";
import { changeConversation, getConversation } from "./store.js";

/** How often a growing answer is stored, for other tabs and in case this one is closed. */
const SAVE_MILLISECONDS = 1000;

/** The answers under way, by the id of their conversation: {turnId, fields, controller}. `fields` is as NO_ANSWER. */
const jobs = new Map();
/** It gets a "progress" event whenever an answer has grown. */
export const answers = new EventTarget();

export function jobOf(conversation) {
  return jobs.get(conversation?.id);
}

export function stopAnswer(conversation) {
  jobOf(conversation)?.controller.abort();
}

function store(conversationId, { turnId, fields }) {
  const snapshot = { ...fields };
  changeConversation(conversationId, (conversation) => changeTurn(conversation, turnId, snapshot));
}

/** Fills in the answer of a turn. It resolves to the turn's new fields, and to whether the model finished. */
export async function answer(conversationId, turnId) {
  const job = { turnId, fields: { ...NO_ANSWER, note: "Unfinished" }, controller: new AbortController() };
  const { fields, controller } = job;
  jobs.set(conversationId, job);
  store(conversationId, job);
  const saveTimer = setInterval(() => store(conversationId, job), SAVE_MILLISECONDS);
  let isComplete = false;
  try {
    await stream(conversationId, job);
    isComplete = true;
  } catch (error) {
    fields.note = controller.signal.aborted ? "Stopped" : "";
    fields.error = controller.signal.aborted ? "" : error.message;
    fields.isTooLong = error instanceof TooLongError;
  }
  // After an error the connection may still be open, and the server still at work.
  controller.abort();
  clearInterval(saveTimer);
  jobs.delete(conversationId);
  store(conversationId, job);
  return { ...fields, isComplete };
}

async function stream(conversationId, { turnId, fields, controller: { signal } }) {
  const failure = await refreshModels();
  if (failure) throw failure;
  signal.throwIfAborted();
  const conversation = getConversation(conversationId);
  fields.model = chosenModel(conversation);
  if (!conversation.model) changeConversation(conversationId, (changed) => (changed.model = fields.model));
  await prepareModel(fields.model, signal);
  const { body, leftOut, firstSent } = await buildRequest(threadUpTo(conversation, turnId), fields.model, signal);
  fields.firstSent = firstSent;
  redraw();

  let firstTokenTime = null;
  let speed = "";
  let ending = "";
  for await (const { choices, usage } of requestEvents("v1/chat/completions", body, signal)) {
    const choice = choices?.[0];
    fields.reasoning += choice?.delta?.reasoning_content ?? "";
    fields.answer += choice?.delta?.content ?? "";
    if (fields.reasoning || fields.answer) firstTokenTime ??= performance.now();
    if (choice?.finish_reason === "length") ending = describeCut(choice, body);
    if (usage) speed = describeSpeed(usage.completion_tokens, performance.now() - (firstTokenTime ?? Infinity));
    answers.dispatchEvent(new Event("progress"));
  }
  const omission = leftOut > 0 && `${counted(leftOut, "earlier turn")} left out`;
  fields.note = [speed, ending, omission].filter(Boolean).join(" · ");
}

function describeCut(choice, body) {
  if (choice.finish_detail === "repetition") return "cut off, as it repeated itself";
  return body.max_tokens ? "cut off at the token limit" : "cut off at the end of the context, or at the server's limit";
}

/** `milliseconds` count from the first token, so the speed leaves out the prefill. */
function describeSpeed(tokens, milliseconds) {
  if (tokens <= 1 || milliseconds <= 0) return counted(tokens, "token");
  const rate = (1000 * (tokens - 1)) / milliseconds;
  return `${counted(tokens, "token")} · ${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`;
}

// An answer whose turn has been deleted, here or in another tab, has nowhere to go.
onRedraw(() => {
  for (const [conversationId, { turnId, controller }] of jobs) {
    if (!findTurn(getConversation(conversationId), turnId)) controller.abort();
  }
});
addEventListener("pagehide", () => jobs.forEach((job, conversationId) => store(conversationId, job)));
