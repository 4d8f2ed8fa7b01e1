"""The chat page in Chromium. With PAGE_SHOTS naming a folder, `test_it_fits_any_screen` leaves screenshots there."""

import json
import os
import shutil

import pytest
import scripted
from harness import FIXTURES, Server, skip_unless_ci
from playwright.sync_api import expect, sync_playwright

CHAT_PATTERN = "**/v1/chat/completions"
ALLOWED_PATHS = ["", "app.js", "markdown.js", "style.css", "v1/models", "v1/chat/completions"]
SAMPLE = """\
# Crossing to the island
The ferry leaves at **7:45** and takes *about* an hour; see [the timetable](https://example.com/a_(b)) or \
https://example.com/map. Ask for `ferry_times`, not ~~boats~~, and note that 2*3*4 is snake_case_safe.

1. Buy a ticket
   - single
   - return, which is ***cheaper***
2. Board

   ```python
   def arrival(departure: str, minutes: int = 60) -> str:  # a line that is too long for the screen of any phone
       return add(departure, minutes)
   ```

| Ferry | Leaves | Fare |
| --- | :-: | --: |
| Morning \\| early | 7:45 | 12.50 |
| Evening | 18:10 | 9.00 |

> The café opens when the first boat is in.

---
"""
HOSTILE = [
    "<script>window.owned = 1</script><img src=/stolen onerror='window.owned = 1'><style>*{display:none}</style>",
    "[a](javascript:window.owned=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](//localhost/x) [e](/v1/models)",
    '[f](http://localhost/"onmouseover="window.owned=1) ![g](http://localhost/stolen.png) [h](http://[)',
    '```"><iframe src=/stolen>\n</code></pre><svg onload=window.owned=1>\n```',
    "| <b>a</b> | b |\n| - | - |\n| <a href=x>c</a> | &lt;d&gt; |",
]
# Each would take minutes or overflow the stack if the work grew faster than the text.
ENORMOUS = [unit * 10_000 for unit in ("> ", "- ", "*a ", "*", "[", "[a](", "`a`` ", "|-", " ", "_a* ", "- a\n  ")]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        skip_unless_ci("the chat page needs Chromium on the PATH")
    expect.set_options(timeout=20 * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must raise nothing, keep to its policy, and ask for nothing but its own."""
    contexts = []
    faults = []

    def open_page(server, **options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()

        def check_request(request):
            if request.url.removeprefix(f"{server.url}/") not in ALLOWED_PATHS:
                faults.append(request.url)

        def check_console(message):
            if "Security Policy" in message.text:
                faults.append(message.text)

        page.on("request", check_request)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", check_console)
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def exchange(page, act):
    """What the page sent when `act` ran, once the answer is complete."""
    with page.expect_request(CHAT_PATTERN) as request:
        act()
    expect(button(page, "Send")).to_be_visible()
    return request.value.post_data_json


def ask(page, question):
    page.get_by_label("Message").fill(question)
    return exchange(page, button(page, "Send").click)


def configure(page, settings):
    button(page, "Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    button(page, "Save").click()


def mock(page, *events, done=True):
    """Answers the page's chat requests with these events, in place of the server."""
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    if done:
        body += "data: [DONE]\n\n"
    page.unroute(CHAT_PATTERN)
    page.route(CHAT_PATTERN, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def delta(text, key="content"):
    return {"choices": [{"delta": {key: text}}]}


def test_a_conversation(visit, script):
    page = visit(script)
    expect(page.get_by_label("Model")).not_to_be_empty()
    page.get_by_label("Message").fill("<b>One</b>")
    page.keyboard.press("Shift+Enter")
    first = exchange(page, lambda: page.keyboard.press("Enter"))["messages"]
    assert first == [{"role": "user", "content": "<b>One</b>\n"}]
    expect(page.locator(".question")).to_have_text("<b>One</b>")
    assert page.locator(".answer").inner_text() == scripted.ANSWER
    expect(page.get_by_role("status")).to_contain_text("Done.")
    expect(page.locator(".note")).to_contain_text("tokens/s")
    expect(page.get_by_text(scripted.REASONING)).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text(scripted.REASONING)).to_be_visible()
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == scripted.ANSWER

    second = ask(page, "Two")["messages"]
    assert second == [*first, {"role": "assistant", "content": scripted.ANSWER}, {"role": "user", "content": "Two"}]
    page.reload()
    assert exchange(page, button(page, "Regenerate").click)["messages"] == second
    expect(page.locator("article")).to_have_count(2)
    button(page, "New chat").click()
    assert ask(page, "Three")["messages"] == [{"role": "user", "content": "Three"}]


def test_settings_and_the_key(visit, script_folder):
    with Server(script_folder, "--api-key", "sesame") as server:
        page = visit(server)
        expect(page.locator("#problem")).to_contain_text("API key")
        numbers = {"Temperature": "0", "Top-p": "0.5", "Max tokens": "6"}
        configure(page, {"System prompt": "Be brief.", "API key": "sesame", **numbers})
        expect(page.locator("#problem")).to_be_empty()
        page.reload()
        sent = ask(page, "Hello")
        assert (sent["temperature"], sent["top_p"], sent["max_tokens"]) == (0, 0.5, 6)
        assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
        expect(page.locator(".note")).to_contain_text("cut off")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_stop_ends_the_work_and_keeps_the_text(visit, script_folder):
    with Server(script_folder, "--context", 2048) as server:
        page = visit(server)
        endless = {"logit_bias": {str(scripted.IDS["FGH"]): 100}, "n": 64}
        page.route(CHAT_PATTERN, lambda route: route.continue_(post_data=route.request.post_data_json | endless))
        for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
            page.get_by_label("Message").fill("Go on")
            page.keyboard.press("Enter")
            expect(page.locator("article[aria-busy=true] .answer")).to_contain_text("FGH")
            stop()
            expect(page.locator(".note").last).to_have_text("Stopped")
            expect(page.locator(".answer").last).to_contain_text("FGH")
            server.until_load(0)
            button(page, "New chat").click()


def test_errors_are_shown_and_the_chat_goes_on(visit, script):
    page = visit(script)
    error = page.locator("article .error").last
    ask(page, "word " * 3000)
    expect(error).to_contain_text("2048")
    assert ask(page, "Less")["messages"] == [{"role": "user", "content": "Less"}]
    expect(error).to_be_empty()
    broken_stream = [delta("Half")]
    failed_stream = [delta("Half"), {"error": {"message": "<i>"}}]
    for events, words in [(broken_stream, "connection broke"), (failed_stream, "<i>")]:
        mock(page, *events, done=False)
        ask(page, "More")
        expect(error).to_contain_text(words)
        expect(page.locator(".answer").last).to_have_text("Half")
    page.route(CHAT_PATTERN, lambda route: route.abort())
    ask(page, "Anyone?")
    expect(error).to_contain_text("cannot be reached")


def test_markdown(visit, script):
    page = visit(script)
    mock(page, delta(SAMPLE))
    ask(page, "Tell me")
    expected = {
        "h3": ["Crossing to the island"],
        "strong": ["7:45", "cheaper"],
        "em": ["about", "cheaper"],
        "del": ["boats"],
        "a[href='https://example.com/a_(b)'], a[href='https://example.com/map']": [
            "the timetable",
            "https://example.com/map",
        ],
        "p > code": ["ferry_times"],
        "ol > li > ul > li": ["single", "return, which is cheaper"],
        "ol > li figcaption span": ["python"],
        "td:first-child": ["Morning | early", "Evening"],
        "td.right": ["12.50", "9.00"],
        "blockquote": ["The café opens when the first boat is in."],
        "hr": [""],
    }
    found = {selector: page.locator(".answer").locator(selector).all_text_contents() for selector in expected}
    assert found == expected
    assert page.locator("pre").text_content().endswith("phone\n    return add(departure, minutes)")
    # Growing a character at a time gives, at each length, what rendering afresh does.
    find_difference = """async (text) => {
        const { render } = await import("./markdown.js");
        const grown = document.createElement("div");
        return [...text].map((_, n) => text.slice(0, n + 1)).find((part) => {
            const fresh = document.createElement("div");
            [grown, fresh].forEach((node) => render(node, part));
            return !grown.isEqualNode(fresh);
        });
    }"""
    assert page.evaluate(find_difference, SAMPLE) is None


def test_model_output_is_never_markup(visit, script):
    page = visit(script)
    text = "\n\n".join(HOSTILE)
    mock(page, delta(text, "reasoning_content"), delta(text))
    ask(page, text)
    expect(page.locator(".answer")).to_contain_text(HOSTILE[0])
    expect(page.locator(".answer")).to_contain_text(HOSTILE[1])
    nodes = page.locator(".markdown *, .question *").evaluate_all(
        "all => all.map(n => [n.localName, n.getAttributeNames()])"
    )
    tags = {"p", "a", "figure", "figcaption", "span", "button", "pre", "code", "div", "table", "thead", "tbody", "tr"}
    assert {tag for tag, _ in nodes} == tags | {"th", "td"}
    attributes = {name for _, names in nodes for name in names}
    assert attributes == {"dir", "href", "title", "target", "rel", "class", "type", "tabindex"}
    links = page.locator(".answer a").evaluate_all("all => all.map(a => a.href)")
    assert links == ["http://localhost/%22onmouseover=%22window.owned=1", "http://localhost/stolen.png"]
    assert page.evaluate("window.owned") is None

    mock(page, delta("\n\nNext\n\n".join(ENORMOUS) + "\n\nThe end"))
    ask(page, "More")
    expect(page.locator(".answer > p").last).to_have_text("The end")


@pytest.mark.parametrize(
    ("name", "width", "height", "scheme"), [("desktop", 1280, 900, "light"), ("phone", 360, 740, "dark")]
)
def test_it_fits_any_screen(visit, script, name, width, height, scheme):
    page = visit(script, viewport={"width": width, "height": height}, color_scheme=scheme, has_touch=name == "phone")
    usage = {"choices": [], "usage": {"completion_tokens": 1}}
    mock(page, delta("The user wants to cross.", "reasoning_content"), delta(SAMPLE + "x" * 200), usage)
    steps = {
        "empty": lambda: expect(page.get_by_label("Model")).to_be_visible(),
        "answer": lambda: ask(page, "How do I get to the island?"),
        "settings": button(page, "Settings").click,
    }
    for step, act in steps.items():
        act()
        assert page.locator("html, #scroller, dialog").evaluate_all(
            "all => all.every(n => n.scrollWidth <= n.clientWidth)"
        )
        expect(button(page, "Save" if step == "settings" else "Send")).to_be_in_viewport(ratio=1)
        if folder := os.environ.get("PAGE_SHOTS"):
            page.screenshot(path=f"{folder}/{name}-{step}.png")
    page.keyboard.press("Escape")
    expect(page.locator("footer")).to_be_in_viewport()


def test_the_picker_chooses_a_skill(visit):
    with Server(FIXTURES / "qwen3", "--skill", f"law={FIXTURES.parent / 'lora/qwen3-plain'}") as server:
        page = visit(server)
        mock(page, delta("Hello"))
        assert ask(page, "Hi")["model"] == "qwen3"
        page.get_by_label("Model").select_option("law")
        assert ask(page, "Hi")["model"] == "law"
