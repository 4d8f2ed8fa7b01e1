// Small helpers for the document, and the one way in which it is brought up to date.
//
// A module that shows some state registers a function with `onRedraw`. Whoever changes any state calls `redraw`.

/** How long a button says that it has copied. */
const COPIED_MILLISECONDS = 1500;

const painters = [];

export function onRedraw(paint) {
  painters.push(paint);
}

export function redraw() {
  for (const paint of painters) paint();
}

export function byId(id) {
  return document.getElementById(id);
}

/** A copy of the element in a template of index.html. */
export function fromTemplate(id) {
  return document.importNode(byId(id).content.firstElementChild, true);
}

/** Leaves an unchanged text alone, so that a selection in it survives and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Makes `children` the children of `parent`. Those that are in place are not moved, so they keep the focus. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** Whether a key in a text box sends its text. A touch keyboard has no Shift+Enter, so there Enter breaks the line. */
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouchScreen();
}

/** Makes a text box as tall as its text. */
export function fitToText(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

/** Moves the focus to the message box, unless that would raise a keyboard over the answer. */
export function focusMessageBox() {
  if (!isTouchScreen()) byId("question").focus();
}

/** For example "1 token" or "2,048 tokens". */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Copies a text, and lets the button say whether that worked. */
export async function copy(button, text) {
  const label = button.querySelector("span");
  button.dataset.result = label.textContent = (await writeClipboard(text)) ? "Copied" : "Not copied";
  setTimeout(() => {
    label.textContent = "Copy";
    delete button.dataset.result;
  }, COPIED_MILLISECONDS);
}

async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, other machines' browsers offer only this older way.
    const fillClipboard = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fillClipboard);
    const hasCopied = document.execCommand("copy");
    document.removeEventListener("copy", fillClipboard);
    return hasCopied;
  }
}
