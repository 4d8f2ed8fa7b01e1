// Takes conversations out of the browser as files, and brings them in.

import { ROOT, fullQuestion, imagesOf, newConversation, newTurn, threadOf, titleFor } from "./conversation.js";
import { navigateTo } from "./navigation.js";
import { load, save } from "./preferences.js";
import { addConversation, allConversations } from "./store.js";

/** It names the layout of an exported file. */
const FORMAT = "lowbeam-chats-1";
const MAX_IMPORT_BYTES = 256 << 20;
const DATA_URL = /^data:image\/\w+;base64,[A-Za-z0-9+/=]+$/;

function download(name, type, text) {
  const url = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** The thread that is shown, for people to read. */
export function exportMarkdown(conversation) {
  const sections = [`# ${conversation.title}`];
  for (const turn of threadOf(conversation)) {
    sections.push("## You", ...imagesOf(turn).map(({ image }) => `![](${image})`), fullQuestion(turn));
    if (turn.answer) sections.push(`## ${turn.model || "Answer"}`, turn.answer);
  }
  download(`${conversation.title}.md`, "text/markdown", `${sections.join("\n\n")}\n`);
}

/** All that is stored of these conversations, for `importJson`. */
export function exportJson(name, conversations) {
  download(`${name}.json`, "application/json", JSON.stringify({ format: FORMAT, conversations }, null, 1));
}

/** A copy of `defaults`, with those of its fields that `given` has in the same type. */
function fieldsLike(defaults, given) {
  const pick = ([name, value]) => [name, typeof given[name] === typeof value ? given[name] : value];
  return Object.fromEntries(Object.entries(defaults).map(pick));
}

function readAttachment(given) {
  const { image, ...file } = fieldsLike({ name: "", text: "", image: "" }, given);
  if (image && !DATA_URL.test(image)) throw new Error("An image is not within the file.");
  return image ? { ...file, image } : file;
}

/** Builds a conversation afresh from a file's, and throws if that is not a tree of turns. */
function readConversation(given) {
  const conversation = newConversation("Untitled", "");
  Object.assign(conversation, fieldsLike({ title: "Untitled", model: "", updated: Date.now() }, given));
  const ids = new Set([ROOT]);
  for (const givenTurn of given.turns) {
    const turn = fieldsLike(newTurn(ROOT, "", []), givenTurn);
    turn.attachments = turn.attachments.map(readAttachment);
    if (!ids.has(turn.parent) || ids.has(turn.id)) throw new Error("The turns are not a tree.");
    if (given.chosen?.[turn.parent] === turn.id) conversation.chosen[turn.parent] = turn.id;
    ids.add(turn.id);
    conversation.turns.push(turn);
  }
  return conversation;
}

/** Adds the conversations of a file that are not here yet, and resolves to their number. It overwrites nothing. */
export async function importJson(file) {
  if (file.size > MAX_IMPORT_BYTES) throw new Error(`“${file.name}” is over the limit of 256 MiB.`);
  let conversations;
  try {
    const content = JSON.parse(await file.text());
    if (content.format !== FORMAT) throw new Error("The format is unknown.");
    conversations = content.conversations.map(readConversation);
  } catch {
    throw new Error(`“${file.name}” is not a JSON file that this page has exported, so nothing was imported.`);
  }
  const contentOf = ({ title, turns }) => JSON.stringify([title, turns.map(({ id, answer }) => [id, answer])]);
  const present = new Set(allConversations().map(contentOf));
  const added = conversations.filter((conversation) => !present.has(contentOf(conversation)));
  await Promise.all(added.map(addConversation));
  return added.length;
}

/** The page of version 0.1 kept one list of turns in the tab. This stores it as a conversation, and opens that. */
export async function adoptTabConversation() {
  const turns = [];
  for (const old of load("sessionStorage", "turns") ?? []) {
    turns.push(fieldsLike(newTurn(turns.at(-1)?.id ?? ROOT, "", []), old));
  }
  if (turns.length === 0) return;
  const conversation = newConversation(titleFor(turns[0]), "", turns);
  if (await addConversation(conversation)) save("sessionStorage", "turns", null);
  navigateTo(conversation.id);
}
