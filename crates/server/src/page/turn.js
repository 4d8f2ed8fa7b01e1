// The view of one turn, with its buttons and its editor. It is a copy of #turn-template in index.html.

import { attachmentView } from "./attachments.js";
import { byId, copy, counted, fitToText, focusMessageBox, fromTemplate, isSendKey, setText } from "./dom.js";
import { branchFrom, deleteTurn, editAnswer, editQuestion, mayAnswer, regenerate, showVersion } from "./editing.js";
import { MarkdownView } from "./markdown.js";
import { statusOf } from "./models.js";
import { announce } from "./notices.js";
import { followEnd } from "./scrolling.js";

export class TurnView {
  element = fromTemplate("turn-template");
  #answer = new MarkdownView(this.#part(".answer"));
  #reasoning = new MarkdownView(this.#part(".reasoning"));
  /** The turn as it was last shown. */
  #turn = null;
  #isBusy = false;

  constructor({ attachments }) {
    this.#part(".attachments").append(...attachments.map(attachmentView));
    this.#part(".thoughts").addEventListener("toggle", () => this.#showReasoning());
    this.element.addEventListener("click", (event) => {
      const button = event.target.closest("button[data-action]");
      // After the first click of a double click, another button may have taken this one's place.
      const mayRepeat = ["previous", "next"].includes(button?.dataset.action);
      if (button && (event.detail < 2 || mayRepeat)) this.#act(button);
    });
  }

  /** `leftOutBefore` counts the turns just above this one that the context had no room for. */
  show(turn, { versions, isBusy, isLeftOut, leftOutBefore }) {
    const hasFinished = this.#isBusy && !isBusy;
    if (isBusy && !this.#isBusy) announce("Answering");
    this.#turn = turn;
    this.#isBusy = isBusy;
    this.element.ariaBusy = String(isBusy);
    this.element.classList.toggle("left-out", isLeftOut);

    const unseen = leftOutBefore === 1 ? "turn" : counted(leftOutBefore, "turn");
    const cut = `The context is full. The model no longer sees the ${unseen} above.`;
    setText(this.#part(".cut"), leftOutBefore > 0 ? cut : "");
    setText(this.#part(".question-heading"), isLeftOut ? "You (left out of the context)" : "You");
    setText(this.#part(".question"), turn.question);
    setText(this.#part(".thoughts > summary"), isBusy && !turn.answer ? "Thinking…" : "Reasoning");
    setText(this.#part(".error"), turn.error);
    this.#part(".thoughts").hidden = !turn.reasoning;
    this.#showReasoning();
    this.#showFooter(versions);
    this.#answer.show(turn.answer, isBusy).then(() => {
      if (hasFinished) announce(`${this.#part(".answer").innerText} ${turn.note}`);
    });
  }

  forgetFailures() {
    this.#answer.forgetFailure();
    this.#reasoning.forgetFailure();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #button(action) {
    return this.#part(`[data-action="${action}"]`);
  }

  /** Reasoning is rendered only while it is unfolded. */
  #showReasoning() {
    if (this.#part(".thoughts").open) this.#reasoning.show(this.#turn.reasoning, this.#isBusy && !this.#turn.answer);
  }

  #showFooter(versions) {
    const { id, answer, model, note } = this.#turn;
    const number = versions.findIndex((version) => version.id === id) + 1;
    this.#part(".versions").hidden = versions.length < 2;
    setText(this.#part(".version"), `${number} / ${versions.length}`);
    this.#button("previous").ariaDisabled = String(number === 1);
    this.#button("next").ariaDisabled = String(number === versions.length);

    this.#button("copy-answer").hidden = !answer;
    this.#button("edit-answer").hidden = !answer || this.#isBusy;
    this.#button("branch").hidden = !answer || this.#isBusy;
    this.#button("regenerate").hidden = !answer || this.#isBusy;
    this.#button("retry").hidden = Boolean(answer) || this.#isBusy;
    const waiting = statusOf(model) === "loading" ? `Loading ${model}…` : "";
    setText(this.#part(".note"), this.#isBusy ? waiting : note);
    setText(this.#part(".author"), this.#isBusy || !answer ? "" : model);
  }

  async #act(button) {
    const turn = this.#turn;
    const { action } = button.dataset;
    switch (action) {
      case "copy-question":
        return copy(button, turn.question);
      case "copy-answer":
        return copy(button, turn.answer);
      case "copy-code":
        return copy(button, button.closest("figure").querySelector("code").textContent);
      case "edit-question":
        return this.#edit(button, this.#part(".asked"), turn.question, "Send", (text) => editQuestion(turn, text));
      case "edit-answer":
        return this.#edit(button, this.#part(".answered"), turn.answer, "Save", (text) => editAnswer(turn, text));
      case "previous":
      case "next": {
        const position = [...byId("turns").children].indexOf(this.element);
        showVersion(turn, action === "next" ? 1 : -1);
        return byId("turns").children[position].querySelector(`[data-action="${action}"]`).focus();
      }
      case "regenerate":
      case "retry":
        if (!mayAnswer()) return;
        regenerate(turn);
        // A retry keeps the turns below it, so its answer may be far from the end.
        if (!this.element.nextElementSibling) followEnd();
        return focusMessageBox();
      case "branch":
        branchFrom(turn);
        return focusMessageBox();
      case "delete":
        await deleteTurn(turn);
        if (!this.element.isConnected) focusMessageBox();
    }
  }

  /** Shows an editor in the place of `section`. `opener` gets the focus back if the edit is cancelled. */
  #edit(opener, section, text, verb, save) {
    const editor = fromTemplate("editor-template");
    const box = editor.querySelector("textarea");
    const close = () => {
      editor.remove();
      section.hidden = false;
      opener.focus();
    };
    editor.querySelector(".primary").textContent = verb;
    editor.addEventListener("reset", close);
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!mayAnswer()) return;
      close();
      save(box.value);
      followEnd();
      focusMessageBox();
    });
    box.addEventListener("input", () => fitToText(box));
    editor.addEventListener("keydown", (event) => {
      if (event.key === "Escape") close();
      else if (event.target === box && isSendKey(event)) editor.requestSubmit();
      else return;
      event.preventDefault();
    });
    section.hidden = true;
    section.after(editor);
    box.value = text;
    box.required = text !== "";
    fitToText(box);
    box.focus();
  }
}
