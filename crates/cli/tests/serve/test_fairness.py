"""No client shuts out another, and none that keeps its side up is cut off."""

import contextlib
import json
import shutil
import time

from harness import CHAT, COMPLETIONS, FIXTURES, HELLO, Server, until

SMALL = {"prompt": [5, 6, 7], "max_tokens": 2}
WIDE = {"type": "object", "properties": {f"field_{i}": {"type": "boolean"} for i in range(6000)}}


def test_a_request_for_many_answers_leaves_room_for_another():
    with Server(FIXTURES / "qwen3", "--context", 1_000_000) as server:
        greedy = server.send(CHAT, {"messages": HELLO, "n": 32, "ignore_eos": True})
        with contextlib.closing(greedy):
            server.until_load(32)
            assert server.json(COMPLETIONS, SMALL)["usage"]["completion_tokens"] > 0
            server.until_load(32)


def test_large_schemas_hold_up_no_small_request_and_stop_with_their_clients(tiny):
    before = tiny.metrics()["prompt_tokens_total"]
    heavy = [tiny.send(COMPLETIONS, {"prompt": [5] * 100, "json_schema": WIDE, "n": 128}) for _ in range(8)]
    tiny.json(COMPLETIONS, SMALL)
    hung_up = tiny.log.count("status=499")
    for connection in heavy:
        connection.close()
    until(lambda: tiny.log.count("status=499") == hung_up + 8)
    assert tiny.metrics()["prompt_tokens_total"] - before < 100 * 128


def test_a_schema_that_is_accepted_does_not_fail_in_the_answer(tiny):
    nested = {"type": "object", "properties": {"inner": WIDE}, "required": ["inner"]}
    words = {"type": "array", "items": {"enum": [f"word {i}" for i in range(15_000)]}, "minItems": 50}
    states = {"type": "string", "pattern": "^[a-z ]*[a-m][a-z ]{24}$"}
    for schema in [nested, words, states]:
        reply = tiny.json(COMPLETIONS, {"prompt": "Hi", "json_schema": schema, "max_tokens": 40, "seed": 1})
        assert len(reply["choices"][0]["text"]) > 10


def test_a_client_that_keeps_reading_gets_its_whole_stream():
    request = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 20, "n": 4}
    with Server(FIXTURES / "qwen3", "--context", 8192, "--client-timeout", 2) as server:
        with contextlib.closing(server.send(COMPLETIONS, request)) as connection:
            response = connection.getresponse()
            for _ in range(120):
                response.read(12_000)
                time.sleep(0.05)
            assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_hybrid_still_has_the_system_prompt_after_fifty_tool_calls(tmp_path):
    """The template drops the reasoning before the last real question, as Qwen3.5's does."""
    model = shutil.copytree(FIXTURES / "qwen3_5", tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' and 'result' not in m.content %}"
        "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.index0 > ns.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chat = [{"role": "system", "content": "You are a careful agent. " * 50}, {"role": "user", "content": "Fix it."}]
    with Server(model, "--context", 32768, "--sequences", 1) as server:
        first = server.chat(chat, max_tokens=2).usage.prompt_tokens
        for call in range(50):
            chat.append({"role": "assistant", "reasoning_content": "Let me look. " * 5, "content": f"read {call}"})
            chat.append({"role": "user", "content": f"result {call} " * 15})
            server.chat(chat, max_tokens=2)
        chat += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Now test it."}]
        assert server.chat(chat, max_tokens=2).usage.prompt_tokens_details.cached_tokens >= first - 128


def test_an_answer_that_loops_ends_and_says_why():
    looping = {"messages": HELLO, "logit_bias": {"70": 100}}
    with Server(FIXTURES / "qwen3", "--context", 1000) as server:
        reply = server.json(CHAT, looping)
        assert (reply["choices"][0]["finish_reason"], reply["choices"][0]["finish_detail"]) == ("length", "repetition")
        assert reply["usage"]["completion_tokens"] == 400
        until(lambda: "finish=repetition" in server.log)
        for wanted in [{"max_tokens": 600}, {"ignore_eos": True}, {"regex": "(?s).*"}]:
            reply = server.json(CHAT, looping | wanted)
            assert reply["usage"]["completion_tokens"] >= 600 and "repetition" not in json.dumps(reply)
