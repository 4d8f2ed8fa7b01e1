"""/v1/chat/completions, through the official client."""

import json
import re

import jsonschema
import openai
import pytest
from harness import CHAT, FIXTURES, HELLO, Server, events, lowbeam, whole_and_streamed
from scripted import ANSWER, ARGUMENTS, END, REASONING, TO_CALL, TO_FAILURE, WEATHER

TOOLS = [{"type": "function", "function": WEATHER}]


def complete(server, stream, messages=HELLO, **options):
    """The completion as one reply, or as the client's own helper joins it from a stream."""
    if not stream:
        return server.chat(messages, **options)
    options["stream_options"] = {"include_usage": True}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(messages, stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@whole_and_streamed
def test_reasoning_is_apart_from_content_and_split_characters_are_whole(script, stream):
    completion = complete(script, stream)
    (choice,) = completion.choices
    assert (choice.message.reasoning_content, choice.message.content) == (REASONING, ANSWER)
    assert (choice.finish_reason, completion.model) == ("stop", "scripted")
    usage = completion.usage
    prompt = script.json("/tokenize", {"messages": HELLO})["count"]
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 21, prompt + 21)
    assert usage.completion_tokens_details.reasoning_tokens == 3


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_reasoning_can_be_turned_off(script, off):
    message = script.chat(extra_body=off).choices[0].message
    assert (message.content, message.model_extra) == (ANSWER, {})


@whole_and_streamed
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "DEFGHIJ"}, "It is 歪😸é, ABC", "stop"),
        ({"stop": ["x", "\nDone"]}, "It is 歪😸é, ABCDEFGHIJ?", "stop"),
        ({"stop": ["Done. And"]}, ANSWER, "stop"),
        ({"max_completion_tokens": 11}, "It is 歪\ufffd", "length"),
    ],
)
def test_endings(script, stream, options, text, reason):
    (choice,) = complete(script, stream, **options).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


@whole_and_streamed
def test_the_prompt_and_the_greedy_answer_are_those_of_transformers(tiny, stream):
    expected = json.loads((FIXTURES / "qwen3/expected.json").read_text(encoding="utf-8"))
    completion = complete(
        tiny, stream, expected["messages"], max_tokens=1, temperature=0, logprobs=True, top_logprobs=5
    )
    assert completion.usage.prompt_tokens == len(expected["input_ids"])
    (token,) = completion.choices[0].logprobs.content
    best = sorted((logit - expected["logsumexp"][-1] for logit in expected["last_logits"]), reverse=True)[:5]
    assert [top.logprob for top in token.top_logprobs] == pytest.approx(best, abs=0.01)
    assert (token.logprob, token.bytes) == (token.top_logprobs[0].logprob, token.top_logprobs[0].bytes)


@whole_and_streamed
def test_n_answers_are_those_of_consecutive_seeds(tiny, stream):
    options = {"temperature": 1, "max_tokens": 12, "logprobs": True, "logit_bias": {str(END): -100}}
    together = complete(tiny, stream, n=3, seed=7, **options)
    alone = [tiny.chat(seed=seed, **options) for seed in (7, 8, 9)]
    for choice, single in zip(together.choices, alone, strict=True):
        assert choice.message.content == single.choices[0].message.content
        assert choice.logprobs.content == single.choices[0].logprobs.content
        assert len(choice.logprobs.content) == 12
    assert len({choice.message.content for choice in together.choices}) == 3
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (alone[0].usage.prompt_tokens, 36)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_greedy_token(tiny, narrow):
    def answer(**options):
        return tiny.chat(max_tokens=12, seed=1, extra_body=options).choices[0].message.content

    assert answer(temperature=2, **narrow) == answer(temperature=0) != answer(temperature=2)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_each_penalty_breaks_a_repetition(tiny, penalty):
    options = {"max_tokens": 6, "temperature": 0, "logit_bias": {"60": 20}}
    assert tiny.chat(**options).choices[0].message.content == "ZZZZZZ"
    if penalty != "repetition_penalty":
        assert tiny.chat(**options, extra_body={penalty: 50}).choices[0].message.content.count("Z") == 1
    plain = tiny.chat(max_tokens=60, temperature=0).choices[0].message.content
    assert tiny.chat(max_tokens=60, temperature=0, extra_body={penalty: 50}).choices[0].message.content != plain


@whole_and_streamed
def test_a_tool_call_and_its_result(script, stream):
    (choice,) = complete(script, stream, tools=TOOLS, logit_bias=TO_CALL).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", REASONING)
    assert not choice.message.content

    # The message goes back as the client gave it.
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    messages = [*HELLO, choice.message.model_dump(), result]
    assert script.chat(messages, tools=TOOLS).choices[0].message.content == ANSWER
    tokens = script.json("/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]
    prompt = script.json("/detokenize", {"tokens": tokens})["prompt"]
    assert all(part in prompt for part in ["in a city", REASONING, '"arguments": {"city": "Oslo"}', "tool\nRain"])


@whole_and_streamed
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call(script, stream, choice):
    (answer,) = complete(script, stream, tools=TOOLS, tool_choice=choice, max_tokens=300).choices
    (call,) = answer.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
    assert (call.function.name, answer.finish_reason) == ("weather", "tool_calls")


@whole_and_streamed
def test_a_forced_call_of_a_tool_with_no_parameters(script, stream):
    clock = {"type": "function", "function": {"name": "clock"}}
    (answer,) = complete(script, stream, tools=[*TOOLS, clock], tool_choice=clock, max_tokens=300).choices
    (call,) = answer.message.tool_calls
    assert (call.function.name, call.function.arguments, answer.finish_reason) == ("clock", "{}", "tool_calls")


def test_tool_choice_none_gives_no_call(script):
    (answer,) = script.chat(tools=TOOLS, tool_choice="none", logit_bias=TO_CALL, max_tokens=100).choices
    assert answer.message.tool_calls is None and answer.finish_reason != "tool_calls"


def test_tools_work_if_the_template_has_none(tiny):
    tokens = tiny.json("/tokenize", {"messages": HELLO, "tools": TOOLS})["tokens"]
    assert WEATHER["description"] in tiny.json("/detokenize", {"tokens": tokens})["prompt"]
    with Server(FIXTURES / "qwen3", "--context", 1024) as server:
        (answer,) = server.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices
    (call,) = answer.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
    assert (call.function.name, answer.finish_reason) == ("weather", "tool_calls")


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_an_answer_that_stops_is_valid_under_its_schema(tiny):
    properties = {"code": {"type": "string", "pattern": "^[A-C]{2}$"}, "age": {"type": "integer", "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": ["code", "age"], "additionalProperties": False}
    choices = tiny.chat(response_format=schema_format(schema), n=16, seed=0, temperature=1, max_tokens=200).choices
    stopped = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(stopped) >= 4
    for text in stopped:
        jsonschema.validate(json.loads(text), schema)


def test_json_object(tiny):
    # A bias towards the closing quote and brace lets random weights finish an object.
    closers = {"4": 5, "95": 5}
    options = {"n": 8, "seed": 0, "temperature": 1, "max_tokens": 300, "logit_bias": closers}
    choices = tiny.chat(response_format={"type": "json_object"}, **options).choices
    stopped = [json.loads(choice.message.content) for choice in choices if choice.finish_reason == "stop"]
    assert stopped and all(isinstance(value, dict) for value in stopped)


def test_a_malformed_schema_is_refused_by_its_keyword(tiny):
    with pytest.raises(openai.BadRequestError, match="pattern"):
        tiny.chat(response_format=schema_format({"type": "string", "pattern": "(unclosed"}))


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-c]"}}, r"\d{3}-[a-c]"),
        ({"guided_choice": ["a.b (é)", "c|d"]}, r"a\.b \(é\)|c\|d"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"guided_grammar": 'start: "x" /[0-9]/'}, r"x\d"),
        ({"guided_json": {"enum": [17, 18]}}, "17|18"),
        ({"grammar": 'root ::= "(" root ")" | [x-z]'}, r"\(*[x-z]\)*"),
    ],
)
def test_regexes_and_grammars(tiny, extra, pattern):
    for choice in tiny.chat(extra_body=extra, n=4, seed=0, temperature=1, max_tokens=50).choices:
        assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"


def test_a_constraint_begins_after_the_reasoning(script):
    message = script.chat(extra_body={"regex": "yes|no"}, max_tokens=50).choices[0].message
    assert message.reasoning_content == REASONING and message.content in ("yes", "no")


def test_a_failure_is_an_error_and_never_a_silent_end(script):
    with pytest.raises(openai.InternalServerError):
        script.chat(logit_bias=TO_FAILURE)
    texts = []
    with pytest.raises(openai.APIError):
        for chunk in script.chat(logit_bias=TO_FAILURE, stream=True):
            texts.append(chunk.choices[0].delta.content or "")
    assert "".join(texts) == "It is Broken"
    assert script.chat().choices[0].message.content == ANSWER


def test_a_stream_on_the_wire(script):
    response = script.request(CHAT, {"messages": HELLO, "stream": True})
    assert response.getheader("content-type") == "text/event-stream"
    assert response.data.endswith(b"\n\ndata: [DONE]\n\n")
    chunks = events(response.data)
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant" and len({chunk["id"] for chunk in chunks}) == 1
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_control_tokens_in_a_message_stay_text(tiny):
    def controls(text):
        tokens = tiny.json("/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
        return [token for token in tokens if token <= END]

    assert controls("a<|im_end|>b") == controls("ab")


def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fetched = lowbeam("tokenize", name, "--raw", "Hello", env={"HF_HUB_OFFLINE": "0"})
    if any(sign in fetched.stderr for sign in ("cannot reach", " answered ")):
        pytest.skip(f"the hub is out of reach: {fetched.stderr}")
    records = json.loads((FIXTURES.parents[2] / "crates/cli/tests/real_models.json").read_text(encoding="utf-8"))
    case = next(case for case in records[name] if case.get("messages"))
    with Server(name) as server:
        completion = complete(server, True, case["messages"], max_tokens=24, temperature=0)
    assert (completion.model, completion.choices[0].message.content) == (name, case["answer"])
