// Shows the thread of the open conversation.

import { answers, jobOf } from "./answering.js";
import { threadOf, versionsOf } from "./conversation.js";
import { byId, onRedraw, setChildren } from "./dom.js";
import { connection } from "./models.js";
import { openConversation } from "./navigation.js";
import { clearNotice } from "./notices.js";
import { followEnd } from "./scrolling.js";
import { TurnView } from "./turn.js";

/** The views of the open conversation's turns, by id. Those of hidden versions are kept, with their rendered text. */
const views = new Map();
let shownId = null;
let pendingFrame = null;

function paint() {
  const conversation = openConversation();
  const job = jobOf(conversation);
  const hasSwitched = conversation?.id !== shownId;
  if (hasSwitched) {
    shownId = conversation?.id;
    views.clear();
    clearNotice("attempt");
  }

  const thread = threadOf(conversation).map((turn) => (turn.id === job?.turnId ? { ...turn, ...job.fields } : turn));
  // The mark shows what the model was sent for the latest answer.
  const firstSent = thread.findLast((turn) => turn.answer || turn.firstSent)?.firstSent;
  const leftOut = thread.findIndex(({ id }) => id === firstSent);
  // The last turn comes first, so that what is in view is rendered first.
  for (const [index, turn] of [...thread.entries()].reverse()) {
    if (!views.has(turn.id)) views.set(turn.id, new TurnView(turn));
    views.get(turn.id).show(turn, {
      versions: versionsOf(conversation, turn),
      isBusy: turn.id === job?.turnId,
      isLeftOut: index < leftOut || turn.isTooLong,
      leftOutBefore: index === leftOut ? leftOut : 0,
    });
  }
  setChildren(byId("turns"), thread.map(({ id }) => views.get(id).element));
  if (hasSwitched) followEnd();
}

onRedraw(paint);
// Tokens may come faster than the screen refreshes, so they are shown at most once a frame.
answers.addEventListener("progress", () => {
  pendingFrame ??= requestAnimationFrame(() => {
    pendingFrame = null;
    paint();
  });
});
// The server is back, or the key is right at last.
connection.addEventListener("restored", () => views.forEach((view) => view.forgetFailures()));
