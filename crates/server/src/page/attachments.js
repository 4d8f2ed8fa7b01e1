// Reads the text files and the images that go with a message, and shows them.

import { counted, fromTemplate } from "./dom.js";
import { isImage, readImage } from "./images.js";

const MAX_FILE_BYTES = 1 << 20;
export const MAX_ATTACHMENTS = 16;

/** Resolves to an attachment, or throws an Error whose message is fit to show. */
export async function readAttachment(file) {
  if (isImage(file)) return { name: file.name, text: "", image: await readImage(file) };
  if (file.size > MAX_FILE_BYTES) throw new Error(`“${file.name}” is over the limit of ${MAX_FILE_BYTES >> 20} MiB.`);
  const buffer = await file.arrayBuffer().catch(() => {
    throw new Error(`“${file.name}” cannot be read. Is it a folder?`);
  });
  const text = decode(new Uint8Array(buffer));
  if (text === null || text.includes("\0") || text.startsWith("%PDF-")) {
    throw new Error(`“${file.name}” is not text in UTF-8 or UTF-16, and only text and images can be attached.`);
  }
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") };
}

/** The text without its byte order mark, or null if the bytes are not text. */
function decode(bytes) {
  let encoding = "utf-8";
  if (bytes[0] === 0xff && bytes[1] === 0xfe) encoding = "utf-16le";
  if (bytes[0] === 0xfe && bytes[1] === 0xff) encoding = "utf-16be";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return null;
  }
}

/** An attachment of a message that has been sent. A text file unfolds to show its text. */
export function attachmentView({ name, text, image }) {
  if (image) return imageView(name, image);
  const view = fromTemplate("attachment-template");
  view.querySelector(".name").textContent = name;
  view.querySelector(".size").textContent = counted(text.trimEnd().split("\n").length, "line");
  view.querySelector("pre").textContent = text;
  return view;
}

export function imageView(name, image) {
  return Object.assign(document.createElement("img"), { src: image, alt: name, title: name });
}
