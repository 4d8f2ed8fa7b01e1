"""llama-server's routes, and filling in the middle on every route that can.

`RECORDED` is what llama-server b9222 answered with the qwen2 fixture's GGUF, whose last tokens were renamed as here.
"""

import json
import shutil
import struct

import ollama
import pytest
from harness import COMPLETIONS, FIXTURES, PATIENCE, Server, events, lowbeam, whole_and_streamed
from scripted import IDS, TO_FAILURE, VOCABULARY, edit, write_reciter

COMPLETION = "/completion"
INFILL = "/infill"
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "ab", "input_suffix": "cd"}
RECORDED = [
    (
        COMPLETION,
        {"prompt": "Hello", "n_predict": 2},
        {"content": "\x18r", "tokens": [], "tokens_predicted": 2, "tokens_evaluated": 4, "tokens_cached": 5},
    ),
    (
        INFILL,
        GAP | {"prompt": "e", "input_extra": [{"filename": "f", "text": "t"}], "n_predict": 4, "return_tokens": True},
        {
            "content": "rehUre",
            "tokens": [267, 74, 55, 267],
            "tokens_evaluated": 31,
            "tokens_cached": 34,
            "prompt": "<|repo_name|>myproject\n<|file_sep|>f\nt<|file_sep|>filename\n"
            "<|fim_prefix|>abe<|fim_suffix|>cd<|fim_middle|>",
        },
    ),
]
RECORDED_IN_BOTH = {"index": 0, "stop": True, "stop_type": "limit", "stopping_word": "", "truncated": False}
PIECE_KEYS = {"index", "content", "tokens", "stop", "id_slot", "tokens_predicted", "tokens_evaluated"}
LAST_KEYS = PIECE_KEYS | set(RECORDED_IN_BOTH)
LAST_KEYS |= {"model", "generation_settings", "prompt", "has_new_line", "tokens_cached", "timings"}
TIMING_KEYS = {
    f"{phase}_{key}" for phase in ["prompt", "predicted"] for key in ["n", "ms", "per_token_ms", "per_second"]
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """The qwen2 fixture, whose last five tokens are those of FIM. As in Qwen's files, they are not special."""
    folder = shutil.copytree(FIXTURES / "qwen2", tmp_path_factory.mktemp("models") / "coder")

    def rename_tokens(tokenizer):
        model = tokenizer["model"]
        del model["merges"][-len(FIM_TOKENS) :]
        for text in reversed(FIM_TOKENS):
            _, token = model["vocab"].popitem()
            tokenizer["added_tokens"].append({"id": token, "content": text, "special": False})

    edit(folder / "tokenizer.json", rename_tokens)
    with Server(folder, "--deterministic", "--temperature", 0, "--sequences", 4) as server:
        yield server


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A model that writes the end of a block and a line after it, and then begins another file."""
    texts = ["go()", "\n    y", "\n  ", "}", "<|file_sep|>", "more"]
    folder = write_reciter(tmp_path_factory.mktemp("reciter"), "", texts, ())
    added = [{"id": token, "content": text} for token, text in enumerate(FIM_TOKENS[:3], VOCABULARY - 3)]
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].extend(added))
    with Server(folder, "--temperature", 0) as server:
        yield server


def complete(server, path, body, stream=False):
    """The last object of a reply, with the text and the tokens of all."""
    if not stream:
        return server.json(path, body)
    response = server.request(path, body | {"stream": True})
    assert response.getheader("content-type") == "text/event-stream" and b"[DONE]" not in response.data
    *pieces, last = events(response.data)
    assert all(set(piece) - {"completion_probabilities"} == PIECE_KEYS and not piece["stop"] for piece in pieces)
    for piece in reversed(pieces):
        for key in piece.keys() & {"content", "tokens", "completion_probabilities"}:
            last[key] = piece[key] + last[key]
    return last


@whole_and_streamed
@pytest.mark.parametrize(("path", "body", "expected"), RECORDED, ids=[COMPLETION, INFILL])
def test_replies_are_llama_servers(coder, path, body, expected, stream):
    reply = complete(coder, path, body, stream)
    if stream and not expected["tokens"]:
        expected = expected | {"tokens": [215, 84]}
    assert {key: reply[key] for key in expected | RECORDED_IN_BOTH} == expected | RECORDED_IN_BOTH
    assert set(reply) == LAST_KEYS
    timings = reply["timings"]
    assert set(timings) == TIMING_KEYS | {"cache_n"}
    assert timings["cache_n"] + timings["prompt_n"] == reply["tokens_evaluated"]


@whole_and_streamed
def test_probabilities_are_llama_servers(coder, stream):
    entries = complete(coder, COMPLETION, {"prompt": "Hello", "n_predict": 2, "n_probs": 1}, stream)
    first = {"id": 215, "token": "\x18", "bytes": [24], "logprob": pytest.approx(-0.533, abs=0.03)}
    second = {"id": 84, "token": "r", "bytes": [114], "logprob": pytest.approx(-1.887, abs=0.03)}
    assert entries["completion_probabilities"] == [entry | {"top_logprobs": [entry]} for entry in [first, second]]


def test_several_answers_are_a_list(coder):
    body = {"prompt": ["Hello", [5, 6]], "n_predict": 1, "n_cmpl": 2, "response_fields": ["index", "prompt", "no"]}
    prompts = ["Hello", "Hello", "#$", "#$"]
    assert coder.json("/completions", body) == [{"index": i, "prompt": text} for i, text in enumerate(prompts)]


@whole_and_streamed
def test_stop_strings_and_grammars(coder, stream):
    stopped = complete(coder, COMPLETION, {"prompt": "Hello", "stop": ["r"]}, stream)
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == ("\x18", "word", "r")
    chosen = complete(coder, COMPLETION, {"prompt": "Hello", "grammar": 'root ::= "yes"'}, stream)
    assert (chosen["content"], chosen["stop_type"]) == ("yes", "eos")


def test_llama_vims_requests_warm_the_cache_and_use_it(coder):
    common = {"id_slot": 0, "input_extra": [{"text": "import os\n" * 20, "time": [1, 2], "filename": "a.py"}]}
    common |= {"stream": False, "cache_prompt": True, "t_max_prompt_ms": 1, "t_max_predict_ms": 1}
    warm_up = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
    assert coder.json(INFILL, common | warm_up | {"samplers": []}) == {}

    fields = ["content", "timings/cache_n", "timings/predicted_per_second", "truncated"]
    body = common | GAP | {"n_predict": 2, "stop": [], "n_indent": 0, "samplers": ["top_k", "top_p", "infill"]}
    reply = coder.json(INFILL, body | {"response_fields": fields})
    assert list(reply) == fields and reply["timings/cache_n"] >= 128
    assert coder.json(INFILL, body | {"cache_salt": "other"})["timings"]["cache_n"] == 0
    assert coder.ignored(INFILL, body) == {"id_slot", "input_extra[].time", "samplers", "t_max_prompt_ms"}


def test_the_infill_sampler_drops_unlikely_tokens(coder):
    def text(**settings):
        return coder.json(INFILL, GAP | {"n_predict": 16, "temperature": 1, "seed": 1} | settings)["content"]

    assert text(samplers=["infill"]) == text(min_p=0.2) != text()


def test_other_files_make_room_but_the_edited_one_is_never_cut(coder):
    files = [{"filename": f"file{number}", "text": "import os\n" * 10} for number in range(10)]
    reply = coder.json(INFILL, GAP | {"input_extra": files, "n_predict": 1})
    assert reply["truncated"] and "file9" in reply["prompt"] and "file0" not in reply["prompt"]
    error = coder.json(INFILL, GAP | {"input_prefix": "import os\n" * 100}, 400)["error"]
    assert (error["code"], error["type"], error["n_ctx"]) == (400, "exceed_context_size_error", 512)
    assert error["n_prompt_tokens"] > 512


@whole_and_streamed
def test_a_middle_ends_at_the_next_file_or_where_its_block_does(reciter, stream):
    whole = complete(reciter, INFILL, GAP, stream)
    assert (whole["content"], whole["stop_type"], whole["has_new_line"]) == ("go()\n    y\n  }", "eos", True)
    block = complete(reciter, INFILL, GAP | {"n_indent": 4}, stream)
    assert (block["content"], block["stop_type"]) == ("go()\n    y\n  ", "limit")
    # A raw prompt's answer may go on to other files.
    assert "}<|file_sep|>more" in complete(reciter, COMPLETION, {"prompt": "ab"}, stream)["content"]


def test_suffix_is_the_same_gap_on_every_route(coder):
    prefix = "ab<|fim_middle|>"
    expected = coder.json(INFILL, {"input_prefix": prefix, "input_suffix": "cd", "n_predict": 6})
    raw_count = coder.json("/tokenize", {"prompt": expected["prompt"]})["count"]
    assert expected["tokens_evaluated"] > raw_count + 5, "the spelled token must stay text"
    answer = (expected["content"], expected["tokens_evaluated"])

    reply = coder.openai.completions.create(model="any", prompt=prefix, suffix="cd", max_tokens=6)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == answer
    client = ollama.Client(coder.url, timeout=PATIENCE, trust_env=False)
    reply = client.generate("any", prefix, "cd", options={"num_predict": 6})
    assert (reply.response, reply.prompt_eval_count) == answer


def test_a_gguf_names_its_own_tokens_and_a_conversion_keeps_them(tmp_path):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    # GGUF's type 4 is u32, and 8 is text. The last entry keeps the tensors aligned.
    ids = {"pre": 382, "suf": 381, "mid": 379}
    entries = [text(f"tokenizer.ggml.fim_{name}_token_id") + struct.pack("<II", 4, id) for name, id in ids.items()]
    entries.append(text("general.url") + struct.pack("<I", 8) + text("x" * 20))
    assert len(b"".join(entries)) % 32 == 0
    source = (FIXTURES.parent / "gguf/qwen2-bf16.gguf").read_bytes()
    (count,) = struct.unpack("<Q", source[16:24])
    gguf = tmp_path / "named.gguf"
    gguf.write_bytes(source[:16] + struct.pack("<Q", count + len(entries)) + b"".join(entries) + source[24:])
    converted = lowbeam("convert", gguf, "-o", tmp_path / "named.cmf", "--codec", "f16")
    assert converted.returncode == 0, converted.stderr
    for name in ["named.gguf", "named.cmf"]:
        with Server(tmp_path / name) as server:
            assert server.json(INFILL, GAP | {"n_predict": 0})["prompt"] == "WheabOncdMor"


REFUSED = [
    (COMPLETION, {}, "prompt"),
    (COMPLETION, {"prompt": ["a", 5]}, "prompt[1]"),
    (COMPLETION, {"prompt": "a", "n_probs": 21}, "n_probs"),
    (COMPLETION, {"prompt": "a", "n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
    (COMPLETION, {"prompt": "a", "n_cmpl": 129}, "n_cmpl"),
    (COMPLETION, {"prompt": "a", "lora": [{"id": 0, "scale": 0.5}]}, "lora"),
    (COMPLETION, {"prompt": "a", "response_fields": ["a"] * 65}, "response_fields"),
    (INFILL, {"input_prefix": "a"}, "input_suffix"),
    (INFILL, GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
    (INFILL, GAP | {"input_extra": [{"text": ""}] * 4097}, "input_extra"),
    (COMPLETIONS, {"prompt": [1], "suffix": "a"}, "suffix"),
    (COMPLETIONS, {"prompt": "a", "suffix": "a", "echo": True}, "suffix"),
    (COMPLETIONS, {"prompt": ["a"] * 128, "suffix": "a" * 70_000}, "suffix"),
]


@pytest.mark.parametrize(("path", "body", "field"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_would_make_the_answer_wrong_is_refused(coder, path, body, field):
    error = coder.json(path, body, 400)["error"]
    assert error["type"] == "invalid_request_error" and error["message"].startswith(f"`{field}`: ")


def test_a_model_without_fim_tokens_says_so(tiny):
    assert "no fill-in-the-middle tokens; use a code model" in tiny.json(INFILL, GAP, 400)["error"]["message"]


def test_a_failure_in_a_stream_is_its_last_event(script):
    body = {"prompt": [IDS["</think>"]], "logit_bias": TO_FAILURE, "stream": True}
    error = events(script.request(COMPLETION, body).data)[-1]["error"]
    assert (error["code"], error["type"]) == (500, "server_error")


def test_props_describe_the_model_and_not_its_path(coder):
    props = coder.json("/props?model=any")
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (512, 4)
    assert (props["model_alias"], props["model_path"]) == ("coder", "coder")
    assert props["chat_template"].startswith("{% for turn in messages %}<|im_start|>")
    with Server(FIXTURES / "qwen3", "--name", "a/b c", "--api-key", "key") as server:
        assert server.json("/props", status=401)["error"]["type"] == "authentication_error"
        found, unknown = (
            server.request(f"/props?model={name}", headers={"x-api-key": "key"}) for name in ["a%2Fb+c", "d"]
        )
        assert json.loads(found.data)["model_alias"] == "a/b c"
        assert json.loads(unknown.data)["error"]["type"] == "not_found_error"
