"""Images as paths, bytes and PIL images, against what transformers made of the same files."""

import base64
import json

import pytest
from conftest import FIXTURES
from PIL import Image

import lowbeam

MODEL = FIXTURES / "images/qwen3_vl"
RECORD = json.loads((MODEL / "expected.json").read_text(encoding="utf-8"))
# One of them is turned by its EXIF, and one is partly transparent.
PICTURES = [FIXTURES / "images/pictures" / name for name in RECORD["pictures"]]
GREEDY = {"temperature": 0, "max_tokens": len(RECORD["greedy_ids"]), "logprobs": 0}
FORMS = {
    "path": lambda path: {"type": "image", "image": path},
    "str": lambda path: {"type": "image", "path": str(path)},
    "bytes": lambda path: {"type": "image", "image": path.read_bytes()},
    "PIL": lambda path: {"type": "image", "image": Image.open(path)},
    "OpenAI": lambda path: {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"},
    },
}


@pytest.fixture(scope="module")
def seeing():
    return lowbeam.Model(MODEL / "hf", device="reference")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_answer_of_transformers(seeing, form):
    parts = map(FORMS[form], PICTURES)
    messages = [
        message | {"content": [next(parts) if part["type"] == "image" else part for part in message["content"]]}
        for message in RECORD["messages"]
    ]
    answer = seeing.generate(messages, **GREEDY)
    assert answer.tokens == RECORD["greedy_ids"]
    assert answer.logprobs == pytest.approx(RECORD["top_logprobs"][-len(answer.tokens) :], abs=2e-3)


def test_a_list_of_images_goes_before_the_text(seeing):
    content = [*map(FORMS["path"], PICTURES), {"type": "text", "text": "What?"}]
    expected = seeing.chat([{"role": "user", "content": content}], **GREEDY).logprobs
    message = {"role": "user", "content": "What?", "images": PICTURES}
    assert seeing.chat([message], **GREEDY).logprobs == pytest.approx(expected, abs=1e-4)
    assert seeing.chat("What?", images=PICTURES, **GREEDY).logprobs == pytest.approx(expected, abs=1e-4)
    assert message["content"] == "What?"


def test_what_is_no_image_is_refused(seeing, model):
    assert seeing.takes_images and not model.takes_images
    for images, error, words in [
        ([b"GIF89a"], lowbeam.InvalidInputError, "not a PNG"),
        (["https://example.invalid/a.png"], lowbeam.InvalidInputError, "no URL is fetched"),
        (["no such.png"], FileNotFoundError, "no such.png"),
        ([1], TypeError, "PIL image"),
        (str(PICTURES[0]), TypeError, "must be a list"),
    ]:
        with pytest.raises(error, match=words):
            seeing.chat("What?", images=images)
    with pytest.raises(lowbeam.InvalidInputError, match="raw prompt"):
        seeing.generate("What?", images=PICTURES)
    with pytest.raises(lowbeam.InvalidInputError, match="image"):
        model.chat("What?", images=PICTURES)


def test_a_tower_may_be_named_or_left_out():
    gguf = MODEL / "gguf/model.gguf"
    assert lowbeam.Model(gguf, device="cpu", mmproj=MODEL / "gguf/mmproj.gguf", image_max_tokens=32).takes_images
    assert not lowbeam.Model(gguf, device="cpu", no_mmproj=True).takes_images
