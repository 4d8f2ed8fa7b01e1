// Requests to the server. Any failure throws an Error whose message is fit to show, with any HTTP `status`.

import { load } from "./preferences.js";

/** A GET, or with a `body` a POST. The paths are relative, so the page also works behind a proxy's prefix. */
async function request(path, body, signal) {
  const key = load("sessionStorage", "key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;

  const { status } = response;
  const refusal = await response.json().catch(() => null);
  let message = refusal?.error?.message ?? `The server answered with status ${status}.`;
  if (status === 401) message = key ? "The server does not accept this API key." : "The server needs its API key.";
  throw Object.assign(new Error(message), { status });
}

export async function requestJson(path, body, signal) {
  return (await request(path, body, signal)).json();
}

/** Yields the JSON of each server-sent event. It throws on an error event, or if the stream ends too soon. */
export async function* requestEvents(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer was complete.");
    const lines = (incompleteLine + value).split("\n");
    incompleteLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length);
      if (data.trim() === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
