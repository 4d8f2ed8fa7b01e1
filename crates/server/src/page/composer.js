// The message box, with its attachments and its buttons. What is unsent is kept for each conversation.

import { jobOf, stopAnswer } from "./answering.js";
import { MAX_ATTACHMENTS, imageView, readAttachment } from "./attachments.js";
import { byId, fitToText, focusMessageBox, fromTemplate, isSendKey, onRedraw, redraw } from "./dom.js";
import { ask, mayAnswer } from "./editing.js";
import { chosenModel, readsOnlyText } from "./models.js";
import { openConversation } from "./navigation.js";
import { clearNotice, showNotice } from "./notices.js";
import { recall, remember } from "./preferences.js";
import { followEnd } from "./scrolling.js";

const box = byId("question");
/** The id of the conversation whose draft is in the box, or "new". */
let draftId = null;
let attachments = [];

export function discardDraft(id) {
  remember(`draft.${id}`, null);
  remember(`attachments.${id}`, null);
}

function showDraft(id) {
  draftId = id;
  box.value = recall(`draft.${id}`) ?? "";
  attachments = recall(`attachments.${id}`) ?? [];
  fitToText(box);
  showAttachments();
  clearNotice("attachments");
}

function showAttachments() {
  const chips = attachments.map((attachment) => {
    const chip = fromTemplate("chip-template");
    chip.querySelector(".name").textContent = attachment.name;
    if (attachment.image) chip.querySelector("svg").replaceWith(imageView("", attachment.image));
    chip.querySelector("button").ariaLabel = `Remove ${attachment.name}`;
    chip.querySelector("button").addEventListener("click", () => {
      setAttachments(attachments.filter((other) => other !== attachment));
      focusMessageBox();
    });
    return chip;
  });
  byId("chips").replaceChildren(...chips);
}

function setAttachments(changed) {
  attachments = changed;
  showAttachments();
  redraw();
  if (!remember(`attachments.${draftId}`, changed.length > 0 ? changed : null)) {
    showNotice("attachments", "The browser cannot keep these files over a reload until they are sent.");
  }
}

async function attach(files) {
  const problems = new Set();
  clearNotice("attachments");
  for (const file of files) {
    try {
      const attachment = await readAttachment(file);
      if (attachments.length < MAX_ATTACHMENTS) setAttachments([...attachments, attachment]);
      else problems.add(`A message may have ${MAX_ATTACHMENTS} files, so the rest are left out.`);
    } catch (error) {
      problems.add(error.message);
    }
  }
  if (problems.size > 0) showNotice("attachments", [...problems].join(" "));
  focusMessageBox();
}

/** Such a message is held back, since its turn would fail and then be sent along with each later one. */
function hasUnreadableImages() {
  return attachments.some(({ image }) => image) && readsOnlyText(chosenModel());
}

onRedraw(() => {
  const conversation = openConversation();
  const isBusy = Boolean(jobOf(conversation));
  if ((conversation?.id ?? "new") !== draftId) showDraft(conversation?.id ?? "new");
  if (!isBusy && document.activeElement === byId("stop")) focusMessageBox();
  if (!isBusy) clearNotice("busy");
  if (!hasUnreadableImages()) clearNotice("images");
  else showNotice("images", `“${chosenModel()}” reads only text. Remove the images, or choose another model.`);
  // Stop has a place of its own. If it took Send's, a double click would stop the answer.
  byId("stop").hidden = !isBusy;
  byId("send").classList.toggle("waiting", isBusy);
});

box.addEventListener("input", () => {
  fitToText(box);
  remember(`draft.${draftId}`, box.value || null);
});
box.addEventListener("keydown", (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  focusMessageBox();
  const question = box.value.toWellFormed();
  const sent = attachments;
  if ((!question.trim() && sent.length === 0) || hasUnreadableImages() || !mayAnswer()) return;
  discardDraft(draftId);
  showDraft(draftId);
  ask(question, sent);
  followEnd();
});
byId("stop").addEventListener("click", () => stopAnswer(openConversation()));
addEventListener("keydown", (event) => {
  const isTaken = event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]");
  if (event.key === "Escape" && !isTaken) stopAnswer(openConversation());
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
box.addEventListener("paste", (event) => {
  // An office program offers a picture of the copied text beside the text.
  const isRichText = ["text/html", "text/plain"].every((type) => event.clipboardData.types.includes(type));
  if (event.clipboardData.files.length === 0 || isRichText) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
