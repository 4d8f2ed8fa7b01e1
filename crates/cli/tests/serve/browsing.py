"""Ways to use the chat page as a person would, and a stand-in for the model whose answers a test writes."""

import json

from playwright.sync_api import expect

CHAT_PATTERN = "**/v1/chat/completions"
# In the page, this answers chat requests with a stream that stays open until the test ends it.
HOLD_STREAMS = """() => {
    const realFetch = window.fetch;
    window.fetch = async (path, options) => {
        if (path !== "v1/chat/completions") return realFetch(path, options);
        const start = (controller) => {
            window.writeData = (data) => controller.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
            options.signal.onabort = () => {
                window.writeData = null;
                controller.error(options.signal.reason);
            };
        };
        return new Response(new ReadableStream({ start }));
    };
}"""


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message")


def turn(page, index):
    return page.locator("article").nth(index)


def chats(page):
    return page.get_by_role("navigation").locator("a .title")


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def delta(text, key="content"):
    return {"choices": [{"delta": {key: text}}]}


def until_idle(page):
    expect(page.locator("article[aria-busy=true], .awaited")).to_have_count(0)


def exchange(page, act):
    """What the page sent when `act` ran, once the answer is complete."""
    with page.expect_request(CHAT_PATTERN) as request:
        act()
    until_idle(page)
    return request.value.post_data_json


def send(page, question):
    box(page).fill(question)
    button(page, "Send").dispatch_event("click")


def ask(page, question, answer=None):
    """Asks, and returns the request. With an `answer`, that comes in place of the model's."""
    if answer is not None:
        mock(page, delta(answer))
    return exchange(page, lambda: send(page, question))


def mock(page, *events, done=True):
    """Answers the page's chat requests with these events, in place of the server."""
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    if done:
        body += "data: [DONE]\n\n"
    page.unroute(CHAT_PATTERN)
    page.route(CHAT_PATTERN, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def configure(page, settings):
    button(page, "Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    button(page, "Save").click()


def another_tab(page):
    """Opens the same address again, in the same browser."""
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


class SlowModel:
    """Takes the model's place in a page, until that is reloaded. An answer grows only when the test writes to it."""

    def __init__(self, page):
        self.page = page
        page.evaluate(HOLD_STREAMS)

    def write(self, text):
        self._send(json.dumps(delta(text)))

    def finish(self):
        self._send("[DONE]")
        until_idle(self.page)

    def _send(self, data):
        # The page's policy forbids the `eval` that `wait_for_function` needs.
        script = """async (data) => {
            for (let tries = 0; !window.writeData && tries < 4000; tries++) {
                await new Promise((resolve) => setTimeout(resolve, 5));
            }
            window.writeData(data);
        }"""
        self.page.evaluate(script, data)
