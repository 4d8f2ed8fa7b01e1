"""Images in every chat route, as the official clients send them, and on the chat page."""

import base64
import io
import json
import random
import shutil
import struct
import zlib

import ollama
import pytest
from browsing import ask, box, button, turn
from harness import CHAT, FIXTURES, MESSAGES, PATIENCE, RESPONSES, Server
from PIL import Image
from playwright.sync_api import expect

IMAGES = FIXTURES.parent / "images"
MODEL = IMAGES / "qwen3_vl"
RECORD = json.loads((MODEL / "expected.json").read_text(encoding="utf-8"))
WIDE = IMAGES / "pictures/wide.png"
TALL = IMAGES / "pictures/tall.webp"


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    """Clients often give a media type that is not the file's."""
    return f"data:image/jpeg;base64,{encoded(data)}"


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def responses_part(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def messages_part(url):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": url.split(",")[1]}}


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def recorded_messages(to_part):
    """The conversation that transformers has answered, with its three pictures in a protocol's parts."""
    parts = (to_part(data_url((IMAGES / "pictures" / name).read_bytes())) for name in RECORD["pictures"])
    return [
        message | {"content": [next(parts) if part["type"] == "image" else part for part in message["content"]]}
        for message in RECORD["messages"]
    ]


def logprobs(tokens):
    return pytest.approx([token.logprob for token in tokens], abs=0.05)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def seeing():
    with Server(MODEL / "hf", "--temperature", 0, "--context", 2048, "--deterministic") as server:
        yield server


@pytest.fixture(scope="module")
def photo():
    """A JPEG whose base64 alone is more than a request may have as text. Its EXIF turns it upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    noise = Image.frombytes("RGB", (2400, 900), random.Random(0).randbytes(3 * 2400 * 900))
    data = saved(noise, "JPEG", quality=100, subsampling=0, exif=exif)
    assert len(data) > 6 * 2**20
    return data


def test_each_protocol_gives_the_prompt_and_the_answer_of_transformers(seeing):
    steps = len(RECORD["greedy_ids"])
    prompt_tokens = len(RECORD["input_ids"])
    expected = RECORD["top_logprobs"][-steps:]
    messages = recorded_messages(chat_part)
    assert seeing.json("/tokenize", {"messages": messages})["tokens"] == RECORD["input_ids"]
    (chat,) = seeing.chat(messages, max_tokens=steps, logprobs=True).choices
    assert expected == logprobs(chat.logprobs.content)

    options = {"model": "any", "max_output_tokens": steps, "include": ["message.output_text.logprobs"]}
    response = seeing.openai.responses.create(input=recorded_messages(responses_part), **options)
    assert response.usage.input_tokens == prompt_tokens
    assert expected == logprobs(response.output[0].content[0].logprobs)
    # A stored response keeps its images.
    later = seeing.openai.responses.create(input="More", previous_response_id=response.id, **options)
    assert later.usage.input_tokens > prompt_tokens

    options = {"model": "any", "messages": recorded_messages(messages_part)}
    assert seeing.anthropic.messages.count_tokens(**options).input_tokens == prompt_tokens
    assert seeing.anthropic.messages.create(**options, max_tokens=steps).content[0].text == chat.message.content


def test_ollamas_images_go_before_the_text(seeing):
    client = ollama.Client(seeing.url, timeout=PATIENCE, trust_env=False)
    options = {"options": {"num_predict": 2}, "logprobs": True}
    for path in (WIDE, TALL):
        expected = seeing.chat(asking(chat_part(data_url(path.read_bytes()))), max_tokens=2, logprobs=True)
        chat = client.chat("any", [{"role": "user", "content": "What?", "images": [path]}], **options)
        for reply in (chat, client.generate("any", "What?", images=[path], **options)):
            assert reply.prompt_eval_count == expected.usage.prompt_tokens
            assert [token.logprob for token in reply.logprobs] == logprobs(expected.choices[0].logprobs.content)
    with pytest.raises(ollama.ResponseError, match="cannot go with `raw`"):
        client.generate("any", "What?", images=[WIDE], raw=True)


def test_a_tools_result_may_be_an_image(seeing):
    url = data_url(WIDE.read_bytes())
    question = {"role": "user", "content": "Look."}
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def chat(content):
        result = {"role": "tool", "tool_call_id": "c1", "content": content}
        return [question, {"role": "assistant", "tool_calls": [call]}, result]

    def count(messages):
        return seeing.chat(messages, max_tokens=1).usage.prompt_tokens

    tokens = count(chat([chat_part(url)]))
    image_tokens = count(asking(chat_part(url))) - count([{"role": "user", "content": "What?"}])
    assert tokens >= count(chat("")) + image_tokens

    items = [
        question,
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": [responses_part(url)]},
    ]
    assert seeing.openai.responses.create(model="any", input=items, max_output_tokens=1).usage.input_tokens == tokens
    blocks = [
        question,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [messages_part(url)]}]},
    ]
    assert seeing.anthropic.messages.count_tokens(model="any", messages=blocks).input_tokens == tokens
    messages = [
        question,
        {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]},
        {"role": "tool", "images": [url.split(",")[1]]},
    ]
    reply = seeing.json("/api/chat", {"messages": messages, "stream": False, "options": {"num_predict": 1}})
    assert reply["prompt_eval_count"] == tokens


def test_base64_is_read_however_it_was_written(seeing):
    def tokens(part):
        return seeing.json("/tokenize", {"messages": asking(part)})["tokens"]

    data = TALL.read_bytes()
    expected = tokens(chat_part(data_url(data)))
    wrapped = base64.encodebytes(data).decode().replace("\n", "\r\n")
    for url in (f"DATA:;base64,{wrapped}", data_url(data).rstrip("="), encoded(data)):
        assert tokens(chat_part(url)) == tokens({"type": "image_url", "image_url": url}) == expected


def test_only_a_whole_image_within_the_request_is_taken(seeing):
    png = WIDE.read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for url, words in [
        (f"{seeing.url}/never-fetched.png", "no URL is fetched"),
        (str(WIDE), "no path is opened"),
        (WIDE.as_uri(), "no path is opened"),
        (data_url(saved(Image.new("RGB", (9, 9)), "GIF")), "not a PNG, JPEG or WebP"),
        (data_url(huge), "60000 × 60000"),
    ]:
        error = seeing.json(CHAT, {"messages": asking(chat_part(url))}, 400)["error"]
        assert error["param"] == "messages[0].content[0].image_url.url" and words in error["message"]

    by_url = {"type": "image", "source": {"type": "url", "url": f"{seeing.url}/never-fetched.png"}}
    for path, body, words in [
        (MESSAGES, {"messages": asking(by_url), "max_tokens": 1}, "no URL is fetched"),
        (RESPONSES, {"input": asking({"type": "input_image", "file_id": "file-1"})}, "keeps no files"),
        (CHAT, {"messages": asking(chat_part(data_url(png[:200])))}, "cannot be decoded"),
        (CHAT, {"messages": asking(chat_part(data_url(png))) * 257}, "256"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": [encoded(png)]}}, "chat/completions"),
    ]:
        assert words in seeing.json(path, body, 400)["error"]["message"]
    assert "GET /never-fetched" not in seeing.log


def test_a_photo_fits_the_body(seeing, photo):
    assert seeing.chat(asking(chat_part(data_url(photo))), max_tokens=1).usage.completion_tokens == 1


def test_clients_are_told_which_models_see(tmp_path):
    shutil.copy(MODEL / "gguf/model.gguf", tmp_path)
    (tmp_path / "towers").mkdir()
    shutil.copy(MODEL / "gguf/mmproj.gguf", tmp_path / "towers/a.gguf")
    (tmp_path / "lowbeam.toml").write_text(f"""
        models.beside = {{ model = '{MODEL / "gguf/model.gguf"}' }}
        models.off = {{ model = '{MODEL / "gguf/model.gguf"}', no-mmproj = true }}
        models.given = {{ model = "model.gguf", mmproj = "towers/a.gguf" }}
        models.alone = {{ model = "model.gguf" }}
    """)
    messages = asking(chat_part(data_url(WIDE.read_bytes())))
    with Server("--config", tmp_path / "lowbeam.toml") as server:
        client = ollama.Client(server.url, timeout=PATIENCE, trust_env=False)
        for model in server.openai.models.list():
            sees = model.id in ("beside", "given")
            assert ("image" in model.architecture["input_modalities"]) == sees
            assert ("vision" in client.show(model.id).capabilities) == sees
            assert server.json(f"/props?model={model.id}")["modalities"]["vision"] == sees
            server.json(CHAT, {"model": model.id, "messages": messages, "max_tokens": 1}, 200 if sees else 400)


def choose(page, name, media_type, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach images or text files").click()
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


def sent_images(message):
    parts = [part for part in message["content"] if part["type"] == "image_url"]
    return [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in parts]


def test_the_page_takes_images_by_its_button_a_drop_and_a_paste(visit, seeing, photo):
    page = visit(seeing)
    chips = page.locator("#chips img")
    png = WIDE.read_bytes()
    choose(page, "wide.png", "image/png", png)
    expect(chips).to_have_count(1)
    # As when an image is copied in a browser, the clipboard also has its HTML.
    copy = """(bytes) => navigator.clipboard.write([new ClipboardItem({
        "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }),
        "text/html": new Blob(["<b></b>"], { type: "text/html" }),
    })])"""
    page.evaluate(copy, list(png))
    box(page).press("ControlOrMeta+V")
    expect(chips).to_have_count(2)
    carry = """(bytes) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], "red.gif", { type: "image/gif" }));
        return transfer;
    }"""
    gif = saved(Image.new("RGB", (40, 30), "red"), "GIF")
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(carry, list(gif))})
    expect(chips).to_have_count(3)
    choose(page, "photo.jpg", "image/jpeg", photo)
    expect(chips).to_have_count(4)
    choose(page, "broken.png", "image/png", png[:20])
    expect(page.locator("#notices")).to_contain_text("“broken.png” is not an image")

    (question,) = ask(page, "What?", "Colours.")["messages"]
    images = sent_images(question)
    opened = [Image.open(io.BytesIO(image)) for image in images]
    assert images[0] == png and question["content"][-1] == {"type": "text", "text": "What?"}
    assert [(image.format, image.size) for image in opened[1:]] == [
        ("PNG", opened[0].size),
        ("JPEG", (40, 30)),
        ("JPEG", (768, 2048)),
    ]
    page.reload()
    expect(turn(page, 0).get_by_alt_text("wide.png")).to_have_js_property("naturalWidth", opened[0].width)
    assert ask(page, "Sure?", "Yes.")["messages"][0] == question


def test_the_page_holds_images_back_from_a_model_that_reads_only_text(visit, tiny):
    page = visit(tiny)
    choose(page, "wide.png", "image/png", WIDE.read_bytes())
    expect(page.locator("#notices")).to_contain_text("reads only text")
    box(page).fill("What?")
    button(page, "Send").click()
    expect(page.locator("article")).to_have_count(0)
    button(page, "Remove wide.png").click()
    expect(page.locator("#notices")).to_be_empty()
    assert ask(page, "What?", "Nothing.")["messages"][0]["content"] == "What?"
