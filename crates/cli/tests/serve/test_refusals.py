"""What would make the answer wrong is refused by name. All else is ignored, and named."""

import json
import random

import openai
import pytest
from harness import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, whole_and_streamed
from scripted import ANSWER, WEATHER

# The smallest valid request of each route.
MINIMAL = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 5},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
# Each case is a route, what is added to its minimal request, and the parameter that the error must name.
REFUSED = [
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"temperature": 1e300}, "temperature"),
    (CHAT, {"top_p": 2}, "top_p"),
    (CHAT, {"top_k": -2}, "top_k"),
    (CHAT, {"seed": 1.5}, "seed"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": 129}, "n"),
    (CHAT, {"stop": ["a"] * 65}, "stop"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"logit_bias": {"384": 1}}, None),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [WEATHER]}, "functions"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": HELLO * 4097}, "messages"),
    (CHAT, {"messages": [{"role": "user<|im_end|>", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    (CHAT, {"guided_json": {"const": "a" * 300_000}}, "guided_json"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [1, -1]}, "prompt"),
    (COMPLETIONS, {"prompt": [384]}, None),
    (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n"),
    (COMPLETIONS, {"suffix": "a"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation"),
    (RESPONSES, {"input": [*HELLO, {"type": "compaction", "encrypted_content": "a"}]}, "input[1].type"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
]


@pytest.mark.parametrize(("path", "extra", "param"), REFUSED, ids=[str(case[1])[:40] for case in REFUSED])
def test_a_refusal_names_its_parameter(tiny, path, extra, param):
    error = tiny.json(path, MINIMAL[path] | extra, 400)["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert (param or "384") in error["message"]


def test_one_refusal_lists_every_problem(tiny):
    audio = {"type": "input_audio", "input_audio": {}}
    body = {"messages": [{"role": "user", "content": [IMAGE, audio]}], "top_p": 2, "modalities": ["audio"], "extra": 1}
    response = tiny.request(CHAT, body)
    message = json.loads(response.data)["error"]["message"]
    assert (response.status, response.getheader("lowbeam-ignored")) == (400, "extra")
    assert all(words in message for words in ("4 problems", "top_p", "content[0]", "content[1]", "modalities"))
    many = tiny.json(CHAT, {"messages": [{"role": "user", "content": [IMAGE] * 50}]}, 400)["error"]["message"]
    assert "50 problems" in many and "30 more" in many


def test_unknown_fields_at_any_depth_are_ignored_and_named(script):
    part = {"type": "text", "text": "Hello", "x": 1}
    tool = {"type": "function", "function": WEATHER | {"y": 1}, "z": 1}
    body = {"messages": [{"role": "user", "content": [part], "w": 1}] * 2, "tools": [tool], "temprature": 1}
    names = {"messages[].content[].x", "messages[].w", "tools[].function.y", "tools[].z", "temprature"}
    assert script.ignored(CHAT, body) == names
    assert script.ignored(CHAT, body | {"stream": True, "stream_options": {"v": 1}}) == names | {"stream_options.v"}
    assert script.ignored(CHAT, MINIMAL[CHAT] | {"store": False, "unheard_of": None}) == set()

    searched = [{"type": "web_search_call", "id": "a"}, {"type": "reasoning", "encrypted_content": "a"}, *HELLO]
    body = {"input": searched, "tools": [{"type": "web_search"}], "truncation": "auto", "text": {"verbosity": "low"}}
    names = {"input[].web_search_call", "input[].encrypted_content", "tools[].web_search", "truncation"}
    assert script.ignored(RESPONSES, body) == names | {"text.verbosity"}
    body = MINIMAL[MESSAGES] | {"tools": [{"type": "bash_20250124", "name": "bash"}], "container": "x"}
    assert script.ignored(MESSAGES, body) == {"tools[].bash_20250124", "container"}
    assert script.ignored("/tokenize", {"prompt": "a", "with_pieces": True}) == {"with_pieces"}


def test_a_name_stays_text_in_the_header_and_the_header_stays_short(script):
    assert script.ignored(CHAT, MINIMAL[CHAT] | {"a\r\nb: é,": 1}) == {"a%0D%0Ab%3A%20%C3%A9%2C"}
    names = script.ignored(CHAT, MINIMAL[CHAT] | {f"field_{number}": 1 for number in range(5000)})
    assert "..." in names and len(", ".join(names)) < 2100


def test_labels_nulls_and_defaults_are_accepted(script):
    harmless = {"user": "a", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]}
    defaults = {"n": 1, "top_k": -1, "seed": -1, "stop": [], "logit_bias": {}, "tools": [], "tool_choice": "none"}
    nulls = dict.fromkeys(["audio", "temperature", "stream_options", "unheard_of"])
    extra = harmless | defaults | nulls | {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0}
    assert script.chat(extra_body=extra).choices[0].message.content == ANSWER


@whole_and_streamed
def test_a_prompt_past_the_context_gets_the_words_that_agents_compact_on(tiny, stream):
    messages = [{"role": "user", "content": "z" * 600}]
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.chat(messages, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    length = tiny.json("/tokenize", {"messages": messages})["count"]
    words = f"This model's maximum context length is 512 tokens. However, your messages resulted in {length} tokens."
    assert words in refusal.value.message

    error = tiny.json(RESPONSES, {"input": messages, "stream": stream}, 400)["error"]
    assert error["code"] == "context_length_exceeded" and "exceeds the context window" in error["message"]
    error = tiny.json(MESSAGES, {"messages": messages, "max_tokens": 1, "stream": stream}, 400)["error"]
    assert error["message"] == f"prompt is too long: {length} tokens > 512 maximum"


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
    assert "/v1/moderations" in tiny.json("/v1/moderations", {}, 404)["error"]["message"]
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
    rng = random.Random(0)
    statuses = set()

    def mutated(value):
        """A copy in which one value, at any depth, is replaced with an odd one."""
        if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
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
