"""What cannot be honoured is refused by name, and what is harmless is not."""

import json
import random

import openai
import pytest
from harness import HELLO
from scripted import ANSWER, WEATHER

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
LEAST = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 5},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    (CHAT, {"temprature": 1}, "temprature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"temperature": 1e300}, "temperature"),
    (CHAT, {"top_p": 2}, "top_p"),
    (CHAT, {"top_k": -2}, "top_k"),
    (CHAT, {"seed": 1.5}, "seed"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"stop": ["a", ""]}, "stop[1]"),
    (CHAT, {"stop": ["a"] * 65}, "stop"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"logit_bias": {"384": 1}}, None),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [WEATHER]}, "functions"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    (CHAT, {"stream_options": {"other": 1}}, "stream_options.other"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": HELLO * 4097}, "messages"),
    (CHAT, {"messages": [{"role": "user<|im_end|>", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    (CHAT, {"guided_json": {"const": "a" * 300_000}}, "guided_json"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [1, -1]}, "prompt"),
    (COMPLETIONS, {"prompt": [384]}, None),
    (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n"),
    (COMPLETIONS, {"echo": True}, "echo"),
    (COMPLETIONS, {"suffix": "a"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "input[0].encrypted_content"),
]


@pytest.mark.parametrize(("path", "extra", "param"), REFUSED, ids=[str(case[1])[:40] for case in REFUSED])
def test_a_refusal_names_its_parameter(tiny, path, extra, param):
    error = tiny.json(path, LEAST[path] | extra, 400)["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert (param or "384") in error["message"]


def test_labels_nulls_and_defaults_are_accepted(script):
    harmless = {"user": "a", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]}
    defaults = {"n": 1, "top_k": -1, "seed": -1, "stop": [], "logit_bias": {}, "tools": [], "tool_choice": "none"}
    nulls = dict.fromkeys(["audio", "temperature", "stream_options", "unheard_of"])
    extra = harmless | defaults | nulls | {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0}
    assert script.chat(extra_body=extra).choices[0].message.content == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_gets_both_numbers(tiny, stream):
    messages = [{"role": "user", "content": "z" * 600}]
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.chat(messages, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    length = tiny.json("/tokenize", {"messages": messages})["count"]
    assert str(length) in refusal.value.message and "512" in refusal.value.message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 1_000_000, "64 levels"),
    ],
    ids=["empty", "no UTF-8", "list", "deep", "very deep"],
)
def test_bodies_that_are_no_request(tiny, body, words):
    assert words in tiny.json(COMPLETIONS, body, 400)["error"]["message"]


def test_unknown_routes_and_methods(tiny):
    assert "/v1/embeddings" in tiny.json("/v1/embeddings", {}, 404)["error"]["message"]
    assert "GET" in tiny.json(CHAT, None, 405)["error"]["message"]


def test_a_value_of_any_wrong_type_anywhere_is_never_the_servers_failure(script):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "b"}]}
    common = {"stop": ["a"], "seed": 1, "temperature": 1, "top_k": 3, "logit_bias": {"5": 1}}
    requests = {
        CHAT: {
            "messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "b"}],
            "tools": [{"type": "function", "function": WEATHER}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "chat_template_kwargs": {"enable_thinking": False},
            **common,
        },
        COMPLETIONS: {"prompt": [[1, 2], [3]], "n": 2, "logprobs": 1, **common},
        RESPONSES: {"input": [*HELLO, {"type": "function_call", **call["function"]}], "guided_json": {"type": "null"}},
        MESSAGES: {"messages": [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]},
    }
    odd = [None, True, -1, 0, 2**64, 1e99, "", "\0", [], [[]], [None], {}, {"type": {}}]
    rng, statuses = random.Random(0), set()

    def mutated(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
            return rng.choice(odd)
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = mutated(value[key])
        return copy

    for path, request in list(requests.items()) * 150:
        body = mutated(request)
        if isinstance(body, dict):
            body = body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 2}
        response = script.request(path, json.dumps(body).encode())
        assert response.status in (200, 400), (body, response.data)
        statuses.add((path, response.status))
    assert len(statuses) == 8
