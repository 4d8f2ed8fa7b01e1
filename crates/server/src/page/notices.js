// What the page tells the user outside the conversation: notices above the message box, and questions in a dialog.

import { byId, fromTemplate, setText } from "./dom.js";

/** The element of each notice, by its topic. A topic has at most one. */
const notices = new Map();

/** `action` is an optional button, as {label, run}. Without one, the notice can be dismissed. */
export function showNotice(topic, text, action) {
  if (!notices.has(topic)) notices.set(topic, byId("notices").appendChild(fromTemplate("notice-template")));
  const notice = notices.get(topic);
  const button = notice.querySelector("button");
  setText(notice.querySelector("p"), text);
  setText(button, action?.label ?? "Dismiss");
  button.onclick = action?.run ?? (() => clearNotice(topic));
}

export function clearNotice(topic) {
  notices.get(topic)?.remove();
  notices.delete(topic);
}

/** Says something to a screen reader alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Resolves to whether the user wants to delete what `question` names. */
export function confirmDeletion(question) {
  const dialog = byId("confirm-dialog");
  byId("confirm-question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "delete"), { once: true });
  });
}
