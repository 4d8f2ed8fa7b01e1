// Turns the server's HTML into elements of the page.
//
// The server escapes all that a model writes. As a second defence, only the elements and attributes that are listed
// here get through, and the page's Content-Security-Policy is a third.

import { fromTemplate } from "./dom.js";

const words = (text) => new Set(text.trim().split(/\s+/));

const ELEMENTS = words(`
  a b blockquote br code del em h1 h2 h3 h4 h5 h6 hr i input li ol p pre s span strong table tbody td th thead tr u ul
  math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace msqrt msub msubsup
  msup mtable mtd mtext mtr munder munderover`);
const ATTRIBUTES = words(`
  checked class data-style disabled href start title type
  accent accentunder depth display displaystyle form height largeop linethickness lspace mathvariant maxsize minsize
  movablelimits notation rspace scriptlevel stretchy symmetric width`);
const SAFE_URL = /^(https?:\/\/|mailto:)/i;

export function toElements(html) {
  // Nothing in a template runs or loads.
  const template = document.createElement("template");
  // Tables and formulas are aligned by `style` attributes. The policy forbids those, unless a script sets them.
  template.innerHTML = html.replace(/<[a-z][^<>]*>/g, (tag) => tag.replace(' style="', ' data-style="'));
  for (const element of template.content.querySelectorAll("*")) restrict(element);
  const fragment = document.importNode(template.content, true);
  decorate(fragment);
  return fragment;
}

function restrict(element) {
  if (!ELEMENTS.has(element.localName)) return element.replaceWith(element.textContent);
  for (const { name, value } of [...element.attributes]) {
    const isUnsafeLink = name === "href" && (element.localName !== "a" || !SAFE_URL.test(value));
    if (!ATTRIBUTES.has(name) || isUnsafeLink) element.removeAttribute(name);
  }
}

function decorate(fragment) {
  const each = (selector, change) => fragment.querySelectorAll(selector).forEach(change);
  each("[data-style]", (element) => (element.style.cssText = element.getAttribute("data-style")));
  each("a[href]", (link) => Object.assign(link, { target: "_blank", rel: "noopener noreferrer" }));
  each("p, ul, ol, h1, h2, h3, h4, h5, h6", (block) => (block.dir = "auto"));
  // An answer's headings rank below those of the page.
  each("h1, h2, h3, h4, h5, h6", (heading) => (heading.ariaLevel = Number(heading.localName[1]) + 2));
  each("table", (table) => wrap(table, Object.assign(document.createElement("div"), { className: "table" })));
  each("math[display]", (math) => wrap(math, Object.assign(document.createElement("span"), { className: "formula" })));
  each("pre", (pre) => {
    const code = pre.firstElementChild;
    const figure = fromTemplate("code-template");
    figure.querySelector(".language").textContent = code.className.replace("language-", "");
    removeLastLineBreak(code);
    wrap(pre, figure);
  });
}

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
}

/** Pasted into a terminal, a line break at the end would run the command. */
function removeLastLineBreak(code) {
  let last = code;
  while (last.lastChild) last = last.lastChild;
  if (last instanceof Text && last.data.endsWith("\n")) last.deleteData(last.length - 1, 1);
}

/**
 * Makes the children of `shown` equal to those of `wanted`, and changes as little as it can. So while an answer grows,
 * a selection, the focus, a pressed button and a scrolled block of code all stay as they are.
 */
export function patch(shown, wanted) {
  const shownNodes = [...shown.childNodes];
  const wantedNodes = [...wanted.childNodes];
  for (const surplus of shownNodes.slice(wantedNodes.length)) surplus.remove();
  wantedNodes.forEach((node, index) => {
    const old = shownNodes[index];
    // A button may be saying "Copied".
    if (old?.isEqualNode(node) || (old?.nodeName === "BUTTON" && node.nodeName === "BUTTON")) return;
    if (!old) shown.append(node);
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, node);
    else old.replaceWith(node);
  });
}

function patchText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}
