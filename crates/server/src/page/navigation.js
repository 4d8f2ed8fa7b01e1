// Which conversation is open. Its id is the address's fragment, so reloading, Back and bookmarks all work.

import { redraw } from "./dom.js";
import { getConversation } from "./store.js";

/** It is undefined in a new chat, which is stored only once it has a question. */
export function openConversation() {
  return getConversation(location.hash.slice(1));
}

/** An empty id opens a new chat. */
export function navigateTo(id) {
  if (id !== location.hash.slice(1)) history.pushState(null, "", id ? `#${id}` : location.pathname + location.search);
  redraw();
}

addEventListener("popstate", redraw);
