// Starts the chat page. Each module sets up its own part of index.html when it is imported; docs/chat.md lists them.

import "./composer.js";
import "./reasoning.js";
import "./settings.js";
import "./sidebar.js";
import "./transcript.js";
import { byId, focusMessageBox, redraw } from "./dom.js";
import { refreshModels } from "./models.js";
import { openStore } from "./store.js";
import { adoptTabConversation } from "./transfer.js";

for (const button of document.querySelectorAll("dialog .cancel")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}

await openStore();
await adoptTabConversation();
redraw();
// Until now, a message would have gone to a new chat in place of the one in the address.
byId("question").disabled = false;
document.body.classList.remove("starting");
focusMessageBox();
refreshModels();
