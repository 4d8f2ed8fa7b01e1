"""The chat page in Chromium: keeping conversations, changing them, and outgrowing the context."""

import json
from pathlib import Path

from browsing import (
    CHAT_PATTERN,
    SlowModel,
    another_tab,
    ask,
    assistant,
    box,
    button,
    chats,
    delta,
    exchange,
    mock,
    send,
    turn,
    user,
)
from harness import Server
from playwright.sync_api import expect


def questions(page):
    return page.locator(".question")


def answers(page):
    return page.locator(".answer")


def manage(page, title, action):
    button(page, f"Options for {title}").click()
    button(page, action).click()


def downloaded(page, act):
    with page.expect_download() as download:
        act()
    return Path(download.value.path()).read_bytes()


def import_file(page, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Import").click()
    chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": data})


def test_conversations_outlive_their_tab(visit, script):
    first_tab = visit(script)
    ask(first_tab, "Ferries", "They leave at *dawn*.")
    button(first_tab, "New chat").click()
    assert ask(first_tab, "Trains", "At noon.")["messages"] == [user("Trains")]
    page = another_tab(first_tab)
    expect(answers(page)).to_have_text(["At noon."])
    first_tab.close()
    page.goto(script.url)
    expect(chats(page)).to_have_text(["Trains", "Ferries"])

    page.get_by_role("searchbox").fill("DAWN")
    expect(chats(page)).to_have_text(["Ferries"])
    page.get_by_role("link", name="Ferries").click()
    expect(answers(page)).to_have_text(["They leave at dawn."])
    page.get_by_role("searchbox").clear()
    button(page, "Options for Ferries").click()
    page.get_by_label("Title").fill("<i>Boats")
    markdown = downloaded(page, button(page, "Export as Markdown").click)
    assert markdown.decode() == "# Ferries\n\n## You\n\nFerries\n\n## scripted\n\nThey leave at *dawn*.\n"
    button(page, "Rename").click()
    exported = downloaded(page, button(page, "Export all").click)
    manage(page, "<i>Boats", "Delete chat")
    button(page, "Delete").click()
    expect(chats(page)).to_have_text(["Trains"])
    expect(answers(page)).to_have_count(0)

    looped = json.loads(exported)
    looped["conversations"][0]["turns"][0]["id"] = "root"
    for damaged in (exported[:-9], json.dumps(looped).encode()):
        import_file(page, damaged)
        expect(page.locator("#notices")).to_contain_text("nothing was imported")
        button(page, "Dismiss").click()
    import_file(page, b"\xef\xbb\xbf" + exported)
    expect(page.locator("#notices")).to_contain_text("Imported 1 new chat.")
    page.reload()
    expect(chats(page)).to_have_text(["Trains", "<i>Boats"])


def test_what_the_released_page_stored_is_carried_over(visit, script):
    page = visit(script)
    expect(box(page)).to_be_enabled()
    turns = [{"question": f"Q{n}", "reasoning": "", "answer": f"A{n}", "note": "", "error": ""} for n in (1, 2)]
    page.evaluate("turns => sessionStorage['lowbeam.turns'] = turns", json.dumps(turns))
    page.evaluate("settings => localStorage['lowbeam.settings'] = settings", '{"system": "", "temperature": "0.3"}')
    page.reload()
    sent = ask(page, "Q3")
    assert sent["messages"] == [user("Q1"), assistant("A1"), user("Q2"), assistant("A2"), user("Q3")]
    assert sent["temperature"] == 0.3
    page.reload()
    expect(chats(page)).to_have_text(["Q1"])


def test_without_storage_it_says_so_and_works(visit, script):
    page = visit(script, "IDBFactory.prototype.open = Storage.prototype.setItem = () => { throw new Error(); }")
    expect(page.locator("#notices")).to_contain_text("not saving your chats")
    ask(page, "One", "1")
    assert ask(page, "Two")["messages"] == [user("One"), assistant("1"), user("Two")]


def test_two_tabs_lose_nothing_of_each_other(visit, script):
    page = visit(script)
    model = SlowModel(page)
    send(page, "One")
    model.write("Begun")
    other = another_tab(page)
    expect(answers(other)).to_have_text(["Begun"])
    expect(other.locator(".note")).to_have_text("Unfinished")
    button(other, "Options for One").click()
    other.get_by_label("Title").fill("Renamed")
    button(other, "Rename").click()
    ask(other, "Two", "2")
    model.write(" and ended")
    model.finish()
    for tab in (page, other):
        expect(answers(tab)).to_have_text(["Begun and ended", "2"])
        expect(chats(tab)).to_have_text(["Renamed"])

    # An answer that is under way does not bring a deleted conversation back.
    send(page, "Three")
    model.write("3")
    manage(other, "Renamed", "Delete chat")
    button(other, "Delete").click()
    expect(chats(page)).to_have_count(0)
    assert page.evaluate("window.writeData") is None
    page.reload()
    expect(page.get_by_text("Your chats are kept here")).to_be_visible()


def test_edit_delete_and_branch(visit, script):
    def edit(index, name, text):
        button(turn(page, index), name).click()
        page.get_by_label("New text").fill(text)
        page.keyboard.press("Enter")

    page = visit(script)
    for number in "123":
        ask(page, f"Q{number}", f"A{number}")
    mock(page, delta("B2"))
    assert exchange(page, lambda: edit(1, "Edit question", "R2"))["messages"] == [
        user("Q1"),
        assistant("A1"),
        user("R2"),
    ]
    expect(answers(page)).to_have_text(["A1", "B2"])
    button(page, "Previous version").click()
    expect(button(page, "Previous version")).to_be_focused()
    page.reload()
    expect(answers(page)).to_have_text(["A1", "A2", "A3"])

    button(turn(page, 0), "Delete turn").click()
    button(page, "Cancel").click()
    button(turn(page, 1), "Branch").click()
    expect(chats(page)).to_have_text(["Q1 (branch)", "Q1"])
    edit(1, "Edit answer", "Better")
    button(turn(page, 0), "Delete turn").click()
    button(page, "Delete").click()
    expect(questions(page)).to_have_text(["Q2"])
    assert ask(page, "Q4", "A4")["messages"] == [user("Q2"), assistant("Better"), user("Q4")]

    page.get_by_role("link", name="Q1", exact=True).click()
    expect(answers(page)).to_have_text(["A1", "A2", "A3"])
    button(turn(page, 1), "Delete turn").click()
    button(page, "Delete").click()
    expect(answers(page)).to_have_text(["A1", "B2"])


def test_regenerate_never_loses_the_old_answer(visit, script_folder):
    with Server(script_folder) as server:
        page = visit(server)
        ask(page, "Hello", "**Old**")
        page.unroute(CHAT_PATTERN)
        model = SlowModel(page)
        button(page, "Regenerate").dblclick()
        model.write("Half")
        expect(answers(page)).to_have_text(["Half"])
        page.keyboard.press("Escape")
        expect(answers(page)).to_have_text(["Old"])
        expect(page.locator(".version")).to_have_text("1 / 2")

        button(page, "Regenerate").click()
        model.write("New")
        model.finish()
        expect(answers(page)).to_have_text(["New"])
        button(page, "Previous version").dblclick()
        expect(answers(page)).to_have_text(["Old"])
    button(page, "Regenerate").click()
    expect(page.locator("#notices")).to_contain_text("The earlier answer stays")
    expect(page.locator(".answer strong")).to_have_text("Old")
    expect(page.locator(".version")).to_have_text("1 / 3")


def test_a_full_context_leaves_out_the_oldest_turns_and_shows_it(visit, script_folder):
    with Server(script_folder, "--context", 512) as server:
        page = visit(server)
        asked = [f"{number} " + "x" * 70 for number in range(7)]
        for question in asked:
            messages = ask(page, question)["messages"]
        sent = [message["content"] for message in messages if message["role"] == "user"]
        left_out = len(asked) - len(sent)
        assert sent == asked[left_out:] and len(sent) > 1 and left_out > 1
        page.reload()
        expect(answers(page)).to_contain_text(["Done."] * len(asked))
        expect(page.locator(".left-out .question")).to_have_text(asked[:left_out])
        expect(turn(page, left_out)).to_contain_text(f"The model no longer sees the {left_out} turns above")
        expect(page.locator(".note").last).to_contain_text(f"{left_out} earlier turns left out")

        # A question that can never fit does not push out those before it.
        send(page, "x" * 600)
        expect(page.locator("article .error").last).to_contain_text("and the context 512 tokens. It is left out")
        assert ask(page, "Less")["messages"][-3:] == [user(asked[-1]), messages[-2], user("Less")]
