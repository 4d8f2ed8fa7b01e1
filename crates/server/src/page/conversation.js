// A conversation as plain data, and what can be done to it. Nothing here touches the page, the storage or the server.
//
// A turn is a question with its answer. The turns form a tree: those with the same parent are versions of each other,
// made by editing or regenerating. One version of each is chosen, and the chosen ones are the thread that is shown.

/** The parent of a first turn. */
export const ROOT = "root";
const TITLE_LENGTH = 60;

/** The part of a turn that the model's answer fills in. */
export const NO_ANSWER = {
  answer: "",
  reasoning: "",
  /** The name of the model that answered. */
  model: "",
  /** The line under the answer, with its speed or why it ended. */
  note: "",
  error: "",
  /** If the context had no room for the whole thread, the id of the earliest turn that the model was sent. */
  firstSent: "",
  /** Whether the question alone is more than the context holds. Such a turn is left out of later requests. */
  isTooLong: false,
};

/** `crypto.randomUUID` is missing on a page that another machine serves over plain HTTP. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** An attachment is {name, text}. That of an image has no text, and a `data:` URL as its `image`. */
export function newTurn(parent, question, attachments) {
  return { id: newId(), parent, question, attachments, ...NO_ANSWER };
}

/** `turns` has each turn after its parent. `chosen` maps a parent to a child; where it has none, the newest counts. */
export function newConversation(title, model, turns = []) {
  return { id: newId(), title, model, updated: Date.now(), turns, chosen: {} };
}

export function titleFor({ question, attachments }) {
  const characters = [...(question.trim() || attachments[0]?.name || "Untitled").replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_LENGTH).join("") + (characters.length > TITLE_LENGTH ? "…" : "");
}

export function findTurn(conversation, id) {
  return conversation?.turns.find((turn) => turn.id === id);
}

/** The turn and its other versions, oldest first. */
export function versionsOf(conversation, { parent }) {
  return conversation.turns.filter((turn) => turn.parent === parent);
}

/** The turns that are shown, from first to last. */
export function threadOf(conversation) {
  const children = Map.groupBy(conversation?.turns ?? [], (turn) => turn.parent);
  const thread = [];
  let parent = ROOT;
  while (children.has(parent)) {
    const versions = children.get(parent);
    const turn = versions.find(({ id }) => id === conversation.chosen[parent]) ?? versions.at(-1);
    thread.push(turn);
    parent = turn.id;
  }
  return thread;
}

/** The turns that lead to this one, and then itself. */
export function threadUpTo(conversation, id) {
  const turns = new Map(conversation.turns.map((turn) => [turn.id, turn]));
  const thread = [];
  for (let turn = turns.get(id); turn; turn = turns.get(turn.parent)) thread.unshift(turn);
  return thread;
}

export function choose(conversation, id) {
  for (const turn of threadUpTo(conversation, id)) conversation.chosen[turn.parent] = turn.id;
}

export function addTurn(conversation, turn) {
  // Another tab may have deleted the parent a moment ago.
  const hasParent = turn.parent === ROOT || findTurn(conversation, turn.parent);
  conversation.turns.push({ ...turn, parent: hasParent ? turn.parent : (threadOf(conversation).at(-1)?.id ?? ROOT) });
  conversation.updated = Date.now();
  choose(conversation, turn.id);
}

export function changeTurn(conversation, id, fields) {
  Object.assign(findTurn(conversation, id) ?? {}, fields);
}

/** Removes one turn. Those that followed it now follow its parent. */
export function removeTurn(conversation, id) {
  const removed = findTurn(conversation, id);
  if (!removed) return;
  conversation.turns = conversation.turns.filter((turn) => turn !== removed);
  for (const turn of conversation.turns) {
    if (turn.parent === id) turn.parent = removed.parent;
  }
  if (conversation.chosen[removed.parent] === id) conversation.chosen[removed.parent] = conversation.chosen[id];
  delete conversation.chosen[id];
}

/** Removes a turn with all that follows it. */
export function removeBranch(conversation, id) {
  const removed = new Set([id]);
  for (const turn of conversation.turns) {
    if (removed.has(turn.parent)) removed.add(turn.id);
  }
  conversation.turns = conversation.turns.filter((turn) => !removed.has(turn.id));
}

export function imagesOf({ attachments }) {
  return attachments.filter(({ image }) => image);
}

/** The question as the model reads it: each text file in a fenced block under its name, and then the text. */
export function fullQuestion({ question, attachments }) {
  const blocks = attachments.filter(({ image }) => !image).map(({ name, text }) => {
    const longestRun = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
    const fence = "`".repeat(longestRun + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...blocks, question].filter(Boolean).join("\n\n");
}
