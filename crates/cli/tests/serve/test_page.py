"""The chat page in Chromium: asking, stopping, settings and models, and what an answer looks like.

With PAGE_SHOTS naming a folder, `test_it_fits_any_screen` leaves screenshots there.
"""

import os

import pytest
import scripted
from browsing import (
    CHAT_PATTERN,
    SlowModel,
    another_tab,
    ask,
    assistant,
    box,
    button,
    clipboard,
    configure,
    delta,
    exchange,
    mock,
    send,
    turn,
    until_idle,
    user,
)
from harness import FIXTURES, Server
from playwright.sync_api import expect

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

The fare for $n$ people is
$$f(n) = \\sum_{k=1}^{n} \\frac{12.5}{\\sqrt{k}}$$

---
"""
HOSTILE = [
    "<script>window.owned = 1</script><img src=/stolen onerror='window.owned = 1'><style>*{display:none}</style>",
    "[a](javascript:window.owned=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](//localhost/x) [e](/v1/models)",
    '[f](http://localhost/"onmouseover="window.owned=1) ![g](http://localhost/stolen.png)',
    '```"><iframe src=/stolen>\n</code></pre><svg onload=window.owned=1>\n```',
    "| <b>a</b> | b |\n| - | - |\n| <a href=x>c</a> | &lt;d&gt; |",
    r"$\text{</math><img src=/stolen>}$ $\operatorname{<img src=/stolen>}$ $\href{javascript:1}{x}$",
]


def test_a_conversation(visit, script):
    page = visit(script)
    box(page).fill("<b>One</b>")
    page.keyboard.press("Shift+Enter")
    first = exchange(page, lambda: page.keyboard.press("Enter"))["messages"]
    assert first == [user("<b>One</b>\n")]
    expect(page.locator(".question")).to_have_text("<b>One</b>")
    expect(page.get_by_role("status")).to_contain_text("Done.")
    assert page.locator(".answer").inner_text() == scripted.ANSWER
    expect(page.locator(".note")).to_contain_text("tokens/s")
    expect(page.get_by_text(scripted.REASONING)).to_be_hidden()
    page.locator(".thoughts summary").click()
    expect(page.get_by_text(scripted.REASONING)).to_be_visible()
    button(page.locator("footer"), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page) == scripted.ANSWER

    switch = page.get_by_role("switch", name="Reasoning")
    expect(switch).to_be_checked()
    switch.click()
    page.reload()
    expect(switch).not_to_be_checked()
    second = ask(page, "Two")
    assert second["messages"] == [*first, assistant(scripted.ANSWER), user("Two")]
    assert second["chat_template_kwargs"] == {"enable_thinking": False}
    expect(turn(page, 1).locator(".answer")).to_contain_text("Done.")
    expect(turn(page, 1).locator(".thoughts")).to_be_hidden()


def test_a_wrong_key_is_named_and_the_right_one_stays_in_its_tab(visit, script_folder):
    with Server(script_folder, "--api-key", "sesame") as server:
        assert server.request("/render", {"text": "a"}).status == 401
        page = visit(server)
        expect(page.locator("#notices")).to_contain_text("needs its API key")
        configure(page, {"API key": "barley"})
        expect(page.get_by_role("dialog")).to_contain_text("does not accept this API key")
        button(page, "Cancel").click()
        expect(page.locator("#notices")).to_contain_text("does not accept this API key")

        numbers = {"Temperature": "0", "Top-p": "0.5", "Max tokens": "6"}
        configure(page, {"System prompt": "Be brief.", "API key": "sesame", **numbers})
        expect(page.locator("#notices")).to_be_empty()
        page.reload()
        sent = ask(page, "Hello")
        assert (sent["temperature"], sent["top_p"], sent["max_tokens"]) == (0, 0.5, 6)
        assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
        expect(page.locator(".note")).to_contain_text("cut off")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_two_tabs_keep_each_others_settings(visit, script):
    page = visit(script)
    other = another_tab(page)
    button(other, "Settings").click()
    other.get_by_label("Top-p").fill("0.5")
    configure(page, {"System prompt": "Be brief."})
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")
    button(other, "Save").click()
    for tab in (other, page):
        sent = ask(tab, "Hello")
        assert (sent["top_p"], sent["messages"][0]["content"]) == (0.5, "Be brief.")


def test_stop_ends_the_work_and_keeps_the_text(visit, script_folder):
    with Server(script_folder, "--context", 2048) as server:
        page = visit(server)
        endless = {"logit_bias": {str(scripted.IDS["FGH"]): 100}, "n": 64, "max_tokens": 2000}
        page.route(CHAT_PATTERN, lambda route: route.continue_(post_data=route.request.post_data_json | endless))
        for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
            send(page, "Go on")
            expect(page.locator("article[aria-busy=true] .answer")).to_contain_text("FGH")
            stop()
            expect(page.locator(".note")).to_have_text("Stopped")
            expect(page.locator(".answer")).to_contain_text("FGH")
            server.until_load(0)
            button(page, "New chat").click()


def test_typing_after_send_goes_to_the_box(visit, script):
    page = visit(script)
    model = SlowModel(page)
    for index, click in enumerate([button(page, "Send").click, button(page, "Send").dblclick]):
        box(page).fill("Hello")
        click()
        model.write("One")
        page.keyboard.type(" next\n")
        expect(box(page)).to_have_value(" next")
        expect(page.locator("#notices")).to_contain_text("still being written")
        model.write(" two")
        model.finish()
        expect(page.locator(".answer")).to_have_text(["One two"] * (index + 1))
        expect(page.locator("#notices")).to_be_empty()


def test_no_failed_question_is_left_out(visit, script):
    page = visit(script)
    page.route(CHAT_PATTERN, lambda route: route.abort())
    ask(page, "One")
    ask(page, "Two")
    expect(page.locator("article .error")).to_contain_text(["cannot be reached"] * 2)
    mock(page, delta("Both"))
    assert exchange(page, button(turn(page, 1), "Retry").click)["messages"] == [user("One\n\nTwo")]
    mock(page, delta("First"))
    assert exchange(page, button(turn(page, 0), "Retry").click)["messages"] == [user("One")]
    expect(page.locator(".answer")).to_have_text(["First", "Both"])

    for events, words in [([], "connection broke"), ([{"error": {"message": "<i>"}}], "<i>")]:
        mock(page, delta("Half"), *events, done=False)
        ask(page, "More")
        expect(page.locator("article .error").last).to_contain_text(words)
        expect(page.locator(".answer").last).to_have_text("Half")


def test_copying_selecting_and_scrolling_while_an_answer_grows(visit, script):
    page = visit(script)
    model = SlowModel(page)
    scroller = page.get_by_role("region", name="Conversation")
    start = "Pick me\n\n" + "Line\n\n" * 40 + f"```python\nx = '{'wide ' * 60}'\n"
    send(page, "Hello")
    model.write(start)
    expect(page.locator("pre .string")).to_be_in_viewport()
    page.locator(".answer pre").evaluate("pre => pre.scrollLeft = 50")

    # The answer is rendered again between the press of the button and its release.
    button(page.locator("figure"), "Copy").hover()
    page.mouse.down()
    model.write("y = 2\n")
    expect(page.locator("pre .constant")).to_have_text("2")
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page) == f"x = '{'wide ' * 60}'\ny = 2"
    button(page.locator("footer"), "Copy").click()
    expect(button(page.locator("footer"), "Copied")).to_be_visible()
    assert clipboard(page) == start + "y = 2\n"

    # The page follows the end again, until the smallest turn of the wheel.
    page.mouse.wheel(0, -200)
    button(page, "Go to the end").click()
    page.locator(".answer").get_by_text("Pick me").evaluate("node => getSelection().selectAllChildren(node)")
    page.mouse.wheel(0, -10)
    expect(scroller).not_to_have_js_property("scrollTop", scroller.evaluate("n => n.scrollHeight - n.clientHeight"))
    model.write("```\n\n" + "More\n\n" * 20 + "**Middle**")
    expect(page.locator("strong")).to_have_text("Middle")
    expect(page.locator("strong")).not_to_be_in_viewport()
    assert page.evaluate("getSelection().toString()").strip() == "Pick me"
    assert page.locator(".answer pre").evaluate("pre => pre.scrollLeft") == 50

    button(page, "Go to the end").click()
    model.write("\n\nMore" * 20 + " *End*")
    expect(scroller.locator("em")).to_be_in_viewport()


def test_an_answer_is_rendered_alike_whole_and_in_pieces(visit, script):
    page = visit(script)
    ask(page, "Tell me", SAMPLE)
    expected = {
        "h1": ["Crossing to the island"],
        "strong": ["7:45", "cheaper"],
        "a[target=_blank]": ["the timetable", "https://example.com/map"],
        "ol > li figcaption .language": ["python"],
        "pre .keyword": ["def", "return"],
        ".table td:first-child": ["Morning | early", "Evening"],
        ".formula mfrac > mn": ["12.5"],
    }
    for selector, texts in expected.items():
        expect(page.locator(".answer").locator(selector)).to_have_text(texts)
    expect(page.locator("td").last).to_have_css("text-align", "right")
    numerator = page.locator("mfrac > mn").bounding_box()
    assert numerator["y"] + numerator["height"] <= page.locator("msqrt").bounding_box()["y"]
    button(page.locator("figure"), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page).startswith("def arrival(")
    assert clipboard(page).endswith("phone\n    return add(departure, minutes)")

    grows_alike = """async (text) => {
        const { MarkdownView } = await import("./page/markdown.js");
        const [grown, whole] = [document.createElement("div"), document.createElement("div")];
        const view = new MarkdownView(grown);
        for (let length = 1; length < text.length; length += 17) await view.show(text.slice(0, length), false);
        await view.show(text, false);
        await new MarkdownView(whole).show(text, false);
        return grown.isEqualNode(whole);
    }"""
    assert page.evaluate(grows_alike, SAMPLE)

    ask(page, "Deeper", "> " * 100 + "deep")
    expect(page.locator(".answer").last).to_have_text("> " * 100 + "deep")
    expect(page.locator(".answer").last).to_have_attribute(
        "data-problem", "Not formatted: the text is nested more than 64 levels deep"
    )


def test_model_output_is_never_markup(visit, script):
    def found():
        nodes = page.locator(".answer *").evaluate_all("all => all.map(n => [n.localName, n.getAttributeNames()])")
        return {tag for tag, _ in nodes}, {name for _, names in nodes for name in names}

    page = visit(script)
    text = "\n\n".join(HOSTILE)
    ask(page, text, text)
    expect(page.locator(".answer table")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text(HOSTILE[0])
    expect(page.locator(".answer")).to_contain_text(HOSTILE[1])
    tags, attributes = found()
    assert not tags & {"script", "img", "style", "iframe", "b"}
    assert not [name for name in attributes if name.startswith("on") or name == "src"]
    links = page.locator(".answer a").evaluate_all("all => all.map(a => a.href)")
    assert links == ["http://localhost/%22onmouseover=%22window.owned=1", "http://localhost/stolen.png"]

    # The page would hold even if the server let markup through.
    button(page, "New chat").click()
    html = "<script>window.owned = 1</script><img src=/stolen><form><button>Go</button></form>"
    html += '<p id=x data-action=delete><a href="javascript:1">link</a>'
    page.route("**/render", lambda route: route.fulfill(json={"html": html}))
    ask(page, "Again", "Anything")
    expect(page.locator(".answer a")).to_be_visible()
    assert found() == ({"p", "a"}, {"dir"})
    assert page.evaluate("window.owned") is None


def test_text_attachments(visit, script):
    def attach(files):
        with page.expect_file_chooser() as chooser:
            button(page, "Attach images or text files").click()
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])

    page = visit(script)
    text = "café\n```\nend\n"
    as_saved = text.replace("\n", "\r\n")
    attach({"a.txt": as_saved.encode("utf-8-sig"), "b.txt": as_saved.encode("utf-16"), "c.txt": b"Unwanted"})
    button(page, "Remove c.txt").click()
    attach({"tool.exe": b"MZ\x90\0", "huge.log": b"a" * (2**20 + 1)})
    expect(page.locator("#notices")).to_contain_text("“tool.exe” is not text")
    expect(page.locator("#notices")).to_contain_text("“huge.log” is over the limit of 1 MiB")
    page.reload()
    blocks = [f"File: {name}\n````\n{text}````" for name in ("a.txt", "b.txt")]
    assert ask(page, "Compare")["messages"] == [user("\n\n".join([*blocks, "Compare"]))]
    expect(page.locator("#chips")).to_be_hidden()
    page.get_by_text("b.txt").click()
    expect(page.locator(".attachment[open] pre")).to_have_text(text)


def test_a_reload_keeps_the_skill_and_the_unsent_text(visit):
    with Server(FIXTURES / "qwen3", "--skill", f"law={FIXTURES.parent / 'lora/qwen3-plain'}") as server:
        page = visit(server)
        picker = page.get_by_label("Model")
        picker.select_option("law")
        box(page).fill("Unsent")
        page.reload()
        expect(box(page)).to_have_value("Unsent")
        assert ask(page, "Hi", "Hello")["model"] == "law"
        expect(page.get_by_role("switch")).to_be_hidden()

        # Each conversation has its own model and its own unsent text.
        box(page).fill("Later")
        button(page, "New chat").click()
        expect(box(page)).to_be_empty()
        picker.select_option("qwen3")
        page.go_back()
        page.reload()
        expect(picker).to_have_value("law")
        expect(box(page)).to_have_value("Later")

        # Once the skill has gone, the base answers only if the user says so.
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "qwen3"}]}))
        send(page, "Still there?")
        expect(turn(page, 1).locator(".error")).to_contain_text("does not offer “law”")
        button(page, "Use qwen3").click()
        assert exchange(page, button(page, "Retry").click)["model"] == "qwen3"


def test_the_picker_shows_loading(visit, script_folder):
    def choose(name):
        """Returns the request to load it, which is held back."""
        with page.expect_request("**/models/load"):
            picker.select_option(name)
        expect(status).to_have_text("Loading…")
        return loads.pop()

    def loaded():
        return [model["id"] for model in server.json("/v1/models")["data"] if model["status"]["value"] == "loaded"]

    with Server(FIXTURES / "qwen3", script_folder) as server:
        page = visit(server)
        picker = page.get_by_label("Model")
        status = page.locator("#model-status")
        expect(status).to_have_text("Not loaded")
        assert server.json("/render", {"text": "a"}) == {"html": "<p>a</p>\n"}
        assert loaded() == []

        loads = []
        page.route("**/models/load", lambda route: loads.append(route))
        choose("scripted").continue_()
        expect(status).to_have_text("Ready")
        expect(page.get_by_role("switch")).to_be_visible()
        assert loaded() == ["scripted"]
        choose("qwen3").fulfill(status=503, json={"error": {"message": "it needs 9 GB"}})
        expect(page.locator("#notices")).to_contain_text("“qwen3” could not be loaded: it needs 9 GB")
        expect(status).to_have_text("Not loaded")

        # A question loads its model too.
        page.unroute("**/models/load")
        assert ask(page, "Hi", "Hello")["model"] == "qwen3"
        expect(status).to_have_text("Ready")
        expect(page.locator("#notices")).to_be_empty()


@pytest.mark.parametrize(
    ("name", "width", "height", "scheme"), [("desktop", 1280, 900, "light"), ("phone", 360, 740, "dark")]
)
def test_it_fits_any_screen(visit, script, name, width, height, scheme):
    def check(step, control):
        containers = page.locator("html, #scroller, dialog, nav")
        expect(control).to_be_in_viewport(ratio=1)
        assert containers.evaluate_all("all => all.every(n => n.scrollWidth <= n.clientWidth)")
        if folder := os.environ.get("PAGE_SHOTS"):
            page.screenshot(path=f"{folder}/{name}-{step}.png")

    page = visit(script, viewport={"width": width, "height": height}, color_scheme=scheme, has_touch=name == "phone")
    check("empty", page.get_by_label("Model"))
    ask(page, "How do I get to the island?", SAMPLE + "x" * 200)
    expect(page.locator("math").first).to_be_visible()
    until_idle(page)
    check("answer", button(page, "Regenerate"))
    button(page, "Settings").click()
    check("settings", button(page, "Save"))
    page.keyboard.press("Escape")
    if name == "phone":
        button(page, "Chats").click()
    check("chats", page.get_by_role("link", name="How do I get to the island?"))
    # Every control has a name for a screen reader.
    assert not [line for line in page.locator("body").aria_snapshot().splitlines() if line.strip() == "- button"]
