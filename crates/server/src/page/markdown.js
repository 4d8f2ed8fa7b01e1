// Shows Markdown, which the server turns into HTML.
//
// A growing answer is sent only a few times a second. What has come since is shown as plain text at its end, and so is
// all of a text that the server cannot render.

import { requestJson } from "./api.js";
import { patch, toElements } from "./markup.js";

/** A growing text waits at least this long between requests. */
const PAUSE_MILLISECONDS = 150;
/** It also waits this many times as long as the last request took, which leaves the processor to the model. */
const PAUSE_FACTOR = 10;
const MAX_PAUSE_MILLISECONDS = 3000;
/** The elements into which plain text can run on. */
const OPEN_BLOCKS = "blockquote, figure, h1, h2, h3, h4, h5, h6, li, ol, p, pre, pre > code, ul";

/** Requests go one at a time, so that a long conversation does not take all of the browser's connections. */
let queue = Promise.resolve();

export class MarkdownView {
  #element;
  #tail = Object.assign(document.createElement("span"), { className: "verbatim" });
  #text = "";
  /** The beginning of the text, which is shown as HTML. */
  #rendered = "";
  /** The text of the last request, whether or not that succeeded. */
  #requested = "";
  #isGrowing = false;
  /** The promise of the requests that are under way, if there are any. */
  #rendering = null;
  #endPause = () => {};

  constructor(element) {
    this.#element = element;
  }

  /** Resolves when the text is shown as well as it will be. */
  async show(text, isGrowing) {
    if (text !== this.#text) {
      this.#text = text;
      // A whole text would flash by as plain text, so it is hidden until it is rendered.
      this.#element.classList.toggle("awaited", !isGrowing && this.#rendered === "");
      this.#showTail();
    }
    this.#isGrowing = isGrowing;
    if (!isGrowing) this.#endPause();
    if (this.#isBehind()) this.#rendering ??= this.#catchUp();
    await this.#rendering;
  }

  /** Lets the next `show` ask again for a text that could not be rendered. */
  forgetFailure() {
    this.#requested = this.#rendered;
  }

  /** White space at the end would be lost in the HTML, so it stays in the tail. */
  #isBehind() {
    return this.#requested !== this.#text.trimEnd();
  }

  async #catchUp() {
    while (this.#isBehind()) {
      queue = queue.then(() => this.#render());
      const milliseconds = await queue;
      if (!this.#isGrowing) continue;
      const pause = Math.min(Math.max(PAUSE_MILLISECONDS, PAUSE_FACTOR * milliseconds), MAX_PAUSE_MILLISECONDS);
      await new Promise((resolve) => {
        this.#endPause = resolve;
        setTimeout(resolve, pause);
      });
    }
    this.#element.classList.remove("awaited");
    this.#rendering = null;
  }

  /** Resolves to the milliseconds that it took. */
  async #render() {
    const start = performance.now();
    const text = this.#text.trimEnd();
    this.#requested = text;
    try {
      // JSON has no way to carry half of a surrogate pair.
      const { html } = await requestJson("render", { text: text.toWellFormed() });
      this.#tail.remove();
      patch(this.#element, toElements(html));
      this.#rendered = text;
      delete this.#element.dataset.problem;
    } catch (error) {
      this.#element.dataset.problem = `Not formatted: ${error.message}`;
    }
    this.#showTail();
    return performance.now() - start;
  }

  #showTail() {
    if (!this.#text.startsWith(this.#rendered)) {
      this.#element.replaceChildren();
      this.#rendered = "";
    }
    this.#tail.textContent = this.#text.slice(this.#rendered.length).trimEnd();
    if (!this.#tail.textContent) return this.#tail.remove();
    if (this.#tail.parentNode) return;
    let host = this.#element;
    while (host.lastElementChild?.matches(OPEN_BLOCKS)) host = host.lastElementChild;
    host.append(this.#tail);
  }
}
