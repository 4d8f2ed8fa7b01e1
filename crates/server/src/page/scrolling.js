// Keeps the end of the conversation in view as it grows, until the user scrolls away from it.

import { byId, focusMessageBox } from "./dom.js";

/** Scrolling down to within so many pixels of the end takes up following again. */
const END_PIXELS = 24;

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

function distanceToEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
}

/** Notes what the user has done since the last call, and then scrolls if the end is to be followed. */
function update() {
  // The browser also scrolls up when the content shrinks, but then the end stays in view.
  if (scroller.scrollTop < lastTop && distanceToEnd() > 1) isFollowing = false;
  if (scroller.scrollTop > lastTop && distanceToEnd() < END_PIXELS) isFollowing = true;
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing || distanceToEnd() < END_PIXELS;
}

export function followEnd() {
  isFollowing = true;
  lastTop = scroller.scrollTop;
  update();
}

function stopFollowing() {
  isFollowing = false;
}

const observer = new ResizeObserver(update);
observer.observe(scroller);
observer.observe(byId("turns"));
scroller.addEventListener("scroll", update);
// A wheel scrolls smoothly, and the next token would cut that short before it had moved.
scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && scroller.scrollTop > 0 && stopFollowing(), {
  passive: true,
});
// What the user is clicking, opening or selecting must not move away.
byId("turns").addEventListener("pointerdown", stopFollowing);
byId("turns").addEventListener("keydown", stopFollowing);
byId("to-end").addEventListener("click", () => {
  followEnd();
  focusMessageBox();
});
