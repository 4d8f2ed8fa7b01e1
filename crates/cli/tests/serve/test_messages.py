"""/v1/messages, through Anthropic's client."""

import json

import anthropic
import pytest
from harness import HELLO, whole_and_streamed
from scripted import ANSWER, ARGUMENTS, REASONING, TO_CALL, TO_FAILURE, WEATHER

TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]


def create(server, stream, **options):
    options = {"model": "any", "messages": HELLO, "max_tokens": 300, **options}
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@whole_and_streamed
def test_thinking_and_text(script, stream):
    system = [{"type": "text", "text": "Be brief. " * 20, "cache_control": {"type": "ephemeral"}}]
    create(script, False, system=system)
    message = create(script, stream, system=system, thinking={"type": "enabled", "budget_tokens": 100})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert (message.content[0].thinking, message.content[1].text) == (REASONING, ANSWER)
    usage = message.usage
    assert (message.stop_reason, usage.output_tokens) == ("end_turn", 21) and usage.cache_read_input_tokens > 0
    counted = script.anthropic.messages.count_tokens(model="any", messages=HELLO, system=system)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens


@whole_and_streamed
def test_endings(script, stream):
    message = create(script, stream, stop_sequences=["Done", "DEFGHIJ", "J?"], thinking={"type": "disabled"})
    assert [block.text for block in message.content] == ["It is 歪😸é, ABC"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "DEFGHIJ")
    assert create(script, stream, max_tokens=7).stop_reason == "max_tokens"
    spent = create(script, stream, thinking={"type": "enabled", "budget_tokens": 1})
    assert (spent.stop_reason, [block.type for block in spent.content]) == ("max_tokens", ["thinking"])


@whole_and_streamed
def test_a_tool_call_and_its_result(script, stream):
    message = create(script, stream, tools=TOOLS, extra_body={"logit_bias": TO_CALL})
    call = message.content[-1]
    assert (message.stop_reason, call.type, call.name, call.input) == ("tool_use", "tool_use", "weather", ARGUMENTS)

    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}, {"type": "text", "text": "So?"}]
    messages = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": result}]
    second = create(script, stream, tools=TOOLS, messages=messages)
    assert second.content[-1].text == ANSWER
    # It is the prompt that chat makes of the same conversation.
    calls = [{"id": call.id, "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}]
    same = [
        *HELLO,
        {"role": "assistant", "reasoning_content": REASONING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
        {"role": "user", "content": "So?"},
    ]
    chat = script.chat(same, tools=[{"type": "function", "function": WEATHER}])
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call(script, choice):
    message = create(script, False, tools=TOOLS, tool_choice=choice)
    assert (message.stop_reason, message.content[-1].name) == ("tool_use", "weather")


def test_a_call_that_is_cut_short_is_left_out(script):
    message = create(script, False, tools=TOOLS, max_tokens=8, extra_body={"logit_bias": TO_CALL})
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["thinking"])


def test_consecutive_messages_of_one_role_are_one_turn(script):
    apart = [{"role": "user", "content": "One"}, {"role": "user", "content": [{"type": "text", "text": "Two"}]}]
    counted = script.anthropic.messages.count_tokens(model="any", messages=apart).input_tokens
    assert counted == script.json("/tokenize", {"messages": [{"role": "user", "content": "One\nTwo"}]})["count"]


def test_the_models_are_listed(script):
    (model,) = script.anthropic.models.list()
    assert script.anthropic.models.retrieve(model.id).display_name == model.id


def test_a_schema(script):
    output = {"format": {"type": "json_schema", "schema": {"enum": ["a", "b"]}}}
    assert json.loads(create(script, False, output_config=output).content[-1].text) in ("a", "b")


SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "no tools of its own"),
    ],
)
def test_refusals_have_anthropics_shape(script, options, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as refusal:
        create(script, False, **options)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "invalid_request_error"


@whole_and_streamed
def test_a_failure_is_an_error(script, stream):
    with pytest.raises(anthropic.APIStatusError) as failure:
        create(script, stream, extra_body={"logit_bias": TO_FAILURE})
    assert failure.value.body["error"]["type"] == "api_error"
