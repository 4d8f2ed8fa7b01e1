// The list of conversations, with its search, and the dialog that renames, exports or deletes one.

import { jobOf } from "./answering.js";
import { discardDraft } from "./composer.js";
import { byId, counted, focusMessageBox, fromTemplate, onRedraw, setChildren, setText } from "./dom.js";
import { navigateTo, openConversation } from "./navigation.js";
import { confirmDeletion, showNotice } from "./notices.js";
import { recall, remember } from "./preferences.js";
import { allConversations, changeConversation, deleteConversation, getConversation } from "./store.js";
import { exportJson, exportMarkdown, importJson } from "./transfer.js";

/** How much of the text before a match and after it is shown. */
const EXCERPT_BEFORE = 12;
const EXCERPT_AFTER = 80;
const DAY_MILLISECONDS = 24 * 60 * 60 * 1000;

/** On a narrow screen the list lies over the conversation. style.css has the same width. */
const narrowScreen = matchMedia("(max-width: 52rem)");
const dialog = byId("chat-dialog");
/** The elements of the list, by the id of their conversation or by the text of their heading. */
const rows = new Map();
/** The id of the conversation that the dialog is about. */
let managedId = null;

// Showing and hiding

function setShown(isShown) {
  const isOverlay = isShown && narrowScreen.matches;
  byId("sidebar").hidden = !isShown;
  byId("scrim").hidden = !isOverlay;
  byId("main").inert = isOverlay;
  byId("toggle-sidebar").ariaExpanded = String(isShown);
}

function resetShown() {
  setShown(!narrowScreen.matches && (recall("sidebar") ?? true));
}

function closeOverlay() {
  if (byId("scrim").hidden) return;
  setShown(false);
  byId("toggle-sidebar").focus();
}

function open(id) {
  closeOverlay();
  navigateTo(id);
  focusMessageBox();
}

resetShown();
narrowScreen.addEventListener("change", resetShown);
byId("toggle-sidebar").addEventListener("click", () => {
  const isShown = byId("sidebar").hidden;
  setShown(isShown);
  if (narrowScreen.matches) byId("close-sidebar").focus();
  else remember("sidebar", isShown);
});
byId("close-sidebar").addEventListener("click", closeOverlay);
byId("scrim").addEventListener("click", closeOverlay);
byId("sidebar").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || byId("scrim").hidden) return;
  event.preventDefault();
  closeOverlay();
});
byId("new").addEventListener("click", () => open(""));

// The list

/** The text around the first match in any turn. It is empty for a match in the title, and null for none. */
function findExcerpt({ title, turns }, query) {
  if (title.toLowerCase().includes(query)) return "";
  for (const { question, answer, attachments } of turns) {
    for (const text of [question, answer, ...attachments.flatMap(({ name, text }) => [name, text])]) {
      const offset = text.toLowerCase().indexOf(query);
      if (offset < 0) continue;
      const start = Math.max(0, offset - EXCERPT_BEFORE);
      return (start > 0 ? "…" : "") + text.slice(start, offset + EXCERPT_AFTER);
    }
  }
  return null;
}

function periodOf(time) {
  const daysAgo = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MILLISECONDS);
  if (daysAgo <= 0) return "Today";
  if (daysAgo === 1) return "Yesterday";
  return daysAgo <= 7 ? "Past week" : "Earlier";
}

function headingRow(period) {
  if (!rows.has(period)) rows.set(period, Object.assign(document.createElement("h2"), { textContent: period }));
  return rows.get(period);
}

function newRow(id) {
  const row = fromTemplate("row-template");
  const link = row.querySelector("a");
  link.href = `#${id}`;
  link.addEventListener("click", (event) => {
    // With these keys, the browser opens the link in another tab.
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(id);
  });
  row.querySelector("button").addEventListener("click", () => manage(id));
  return row;
}

function conversationRow(conversation, excerpt) {
  if (!rows.has(conversation.id)) rows.set(conversation.id, newRow(conversation.id));
  const row = rows.get(conversation.id);
  setText(row.querySelector(".title"), conversation.title);
  setText(row.querySelector(".excerpt"), excerpt);
  row.querySelector("a").ariaCurrent = conversation === openConversation() ? "page" : null;
  row.querySelector("button").ariaLabel = `Options for ${conversation.title}`;
  row.classList.toggle("answering", Boolean(jobOf(conversation)));
  return row;
}

function paint() {
  const query = byId("search").value.trim().toLowerCase();
  const conversations = allConversations();
  const shown = new Set();
  for (const conversation of conversations) {
    const excerpt = findExcerpt(conversation, query);
    if (excerpt === null) continue;
    shown.add(headingRow(periodOf(conversation.updated)));
    shown.add(conversationRow(conversation, excerpt));
  }
  setChildren(byId("chats"), [...shown]);
  const emptiness = query ? "No chat has these words." : "Your chats are kept here, in this browser.";
  setText(byId("no-chats"), shown.size > 0 ? "" : emptiness);
  byId("export-all").disabled = conversations.length === 0;
  document.title = openConversation() ? `${openConversation().title} · lowbeam` : "lowbeam";
}

onRedraw(paint);
byId("search").addEventListener("input", paint);

// One conversation's dialog

function manage(id) {
  managedId = id;
  byId("chat-title").value = getConversation(id).title;
  dialog.showModal();
  byId("chat-title").select();
}

// Another tab may delete the conversation while its dialog is open.
onRedraw(() => {
  if (dialog.open && !getConversation(managedId)) dialog.close();
});
dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const title = byId("chat-title").value.trim();
  changeConversation(managedId, (changed) => (changed.title = title));
  dialog.close();
});
byId("export-markdown").addEventListener("click", () => exportMarkdown(getConversation(managedId)));
byId("export-json").addEventListener("click", () => {
  const conversation = getConversation(managedId);
  exportJson(conversation.title, [conversation]);
});
byId("delete-chat").addEventListener("click", async () => {
  const { id, title } = getConversation(managedId);
  dialog.close();
  if (!(await confirmDeletion(`Delete “${title}”? This cannot be undone.`))) return;
  if (openConversation()?.id === id) navigateTo("");
  deleteConversation(id);
  discardDraft(id);
  focusMessageBox();
});

// All conversations

byId("export-all").addEventListener("click", () => exportJson("lowbeam-chats", allConversations()));
byId("import").addEventListener("click", () => byId("import-file").click());
byId("import-file").addEventListener("change", async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  closeOverlay();
  try {
    showNotice("import", `Imported ${counted(await importJson(file), "new chat")}.`);
  } catch (error) {
    showNotice("import", error.message);
  }
});
