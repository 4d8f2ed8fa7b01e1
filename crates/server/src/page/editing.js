// What the user can do to the open conversation: ask, regenerate, edit, delete and branch.

import { answer, jobOf } from "./answering.js";
import {
  ROOT, addTurn, choose, newConversation, newTurn, removeBranch, removeTurn, threadOf, threadUpTo, titleFor,
  versionsOf,
} from "./conversation.js";
import { chosenModel } from "./models.js";
import { navigateTo, openConversation } from "./navigation.js";
import { clearNotice, confirmDeletion, showNotice } from "./notices.js";
import { addConversation, changeConversation } from "./store.js";

/** Whether the open conversation can start an answer. If not, a notice says why. */
export function mayAnswer() {
  if (jobOf(openConversation())) {
    showNotice("busy", "An answer is still being written. Wait for it, or stop it.");
    return false;
  }
  clearNotice("attempt");
  return true;
}

function addAndAnswer(conversation, turn) {
  changeConversation(conversation.id, (changed) => addTurn(changed, turn));
  return answer(conversation.id, turn.id);
}

export function ask(question, attachments) {
  let conversation = openConversation();
  const turn = newTurn(threadOf(conversation).at(-1)?.id ?? ROOT, question, attachments);
  if (!conversation) {
    conversation = newConversation(titleFor(turn), chosenModel());
    addConversation(conversation);
    navigateTo(conversation.id);
  }
  addAndAnswer(conversation, turn);
}

/** Answers a question again, as a new version. Unless that is finished, the old answer is shown again. */
export async function regenerate(old) {
  const conversation = openConversation();
  if (!old.answer && !old.reasoning) return answer(conversation.id, old.id);

  const turn = newTurn(old.parent, old.question, old.attachments);
  const attempt = await addAndAnswer(conversation, turn);
  if (attempt.isComplete) return;
  changeConversation(conversation.id, (changed) => {
    // Another tab may have gone on from the attempt.
    if (changed.turns.some(({ parent }) => parent === turn.id)) return;
    if (!attempt.answer && !attempt.reasoning) removeTurn(changed, turn.id);
    if (old.answer) choose(changed, old.id);
  });
  if (attempt.error) showNotice("attempt", `${attempt.error} The earlier answer stays.`);
}

export function editQuestion(old, question) {
  addAndAnswer(openConversation(), newTurn(old.parent, question, old.attachments));
}

export function editAnswer(old, text) {
  const turn = { ...newTurn(old.parent, old.question, old.attachments), answer: text, note: "Edited" };
  changeConversation(openConversation().id, (changed) => addTurn(changed, turn));
}

/** Shows the version that is `step` places after this one. */
export function showVersion(turn, step) {
  const conversation = openConversation();
  const versions = versionsOf(conversation, turn);
  const wanted = versions[versions.findIndex(({ id }) => id === turn.id) + step];
  if (wanted) changeConversation(conversation.id, (changed) => choose(changed, wanted.id));
}

/** What follows one version makes no sense after another, so a version is deleted with its whole branch. */
export async function deleteTurn(turn) {
  const conversation = openConversation();
  const hasVersions = versionsOf(conversation, turn).length > 1;
  const question = hasVersions
    ? "Delete this version, and all that follows it? The other versions stay."
    : "Delete this message and its answer? Later messages stay.";
  const remove = hasVersions ? removeBranch : removeTurn;
  if (await confirmDeletion(question)) changeConversation(conversation.id, (changed) => remove(changed, turn.id));
}

/** Opens a new conversation that is a copy of the thread up to this turn. */
export function branchFrom(turn) {
  const conversation = openConversation();
  const turns = structuredClone(threadUpTo(conversation, turn.id));
  const branch = newConversation(`${conversation.title} (branch)`, conversation.model, turns);
  addConversation(branch);
  navigateTo(branch.id);
}
