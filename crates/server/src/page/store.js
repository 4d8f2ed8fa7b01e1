// Keeps the conversations in IndexedDB, and a copy of them in memory from which the page is drawn.
//
// Several tabs may work on one conversation. So a change is a function, which is applied to the copy at once, and then
// to the stored conversation within a transaction. No tab overwrites what another has written, and each tells the
// others what it has changed.

import { redraw } from "./dom.js";
import { clearNotice, showNotice } from "./notices.js";

const DATABASE = "lowbeam";
const TABLE = "conversations";

const conversations = new Map();
/** For each conversation with writes under way, the promise of the last one. */
const lastWrites = new Map();
/** The ids of the conversations that could not be written, and whose copy in memory is therefore the newer one. */
const unsaved = new Set();
const otherTabs = new BroadcastChannel(DATABASE);
let database = null;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function warnOfLoss(error) {
  showNotice("storage", `This browser is not saving your chats (${error?.name}). Export them before you leave.`);
}

export async function openStore() {
  try {
    const request = indexedDB.open(DATABASE);
    request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
    database = await resultOf(request);
    const stored = await resultOf(database.transaction(TABLE).objectStore(TABLE).getAll());
    for (const conversation of stored) conversations.set(conversation.id, conversation);
  } catch (error) {
    warnOfLoss(error);
  }
}

export function getConversation(id) {
  return conversations.get(id);
}

/** The most recent come first. */
export function allConversations() {
  return [...conversations.values()].sort((left, right) => right.updated - left.updated);
}

/** Like the two below, it resolves to whether the change was stored. */
export function addConversation(conversation) {
  const original = structuredClone(conversation);
  conversations.set(conversation.id, conversation);
  return write(conversation.id, () => original);
}

/** `change` modifies the conversation that it is given. It runs twice, and not at all on a deleted conversation. */
export function changeConversation(id, change) {
  if (conversations.has(id)) change(conversations.get(id));
  return write(id, (stored) => {
    if (unsaved.has(id)) return conversations.get(id);
    if (stored) change(stored);
    return stored;
  });
}

export function deleteConversation(id) {
  conversations.delete(id);
  return write(id, () => undefined);
}

/** Replaces a stored conversation with what `replace` makes of it. Undefined stands for none. */
async function write(id, replace) {
  const writing = transact(id, replace);
  lastWrites.set(id, writing);
  redraw();
  try {
    const stored = await writing;
    if (unsaved.delete(id) && unsaved.size === 0) clearNotice("storage");
    otherTabs.postMessage(id);
    // While a later write is under way, the copy in memory has a change that this result lacks.
    if (lastWrites.get(id) === writing) adopt(id, stored);
    return true;
  } catch (error) {
    unsaved.add(id);
    if (database) warnOfLoss(error);
    return false;
  } finally {
    if (lastWrites.get(id) === writing) lastWrites.delete(id);
  }
}

function transact(id, replace) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(TABLE, "readwrite");
    const table = transaction.objectStore(TABLE);
    let result;
    table.get(id).onsuccess = ({ target }) => {
      result = replace(target.result);
      if (result) table.put(result);
      else table.delete(id);
    };
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function adopt(id, stored) {
  if (stored) conversations.set(id, stored);
  else conversations.delete(id);
  redraw();
}

otherTabs.onmessage = async ({ data: id }) => {
  if (!database) return;
  const stored = await resultOf(database.transaction(TABLE).objectStore(TABLE).get(id));
  if (!lastWrites.has(id) && !unsaved.has(id)) adopt(id, stored);
};
