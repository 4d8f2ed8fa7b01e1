"""/v1/responses, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from harness import RESPONSES, events, whole_and_streamed
from scripted import ANSWER, ARGUMENTS, REASONING, TO_CALL, TO_FAILURE, WEATHER

TOOLS = [{"type": "function", **WEATHER}]


def respond(server, stream, **options):
    """The response. A stream's events must be in order, and its deltas must join to the last event's items."""
    options = {"model": "any", "input": "Hello", **options}
    if not stream:
        return server.openai.responses.create(**options)
    received = list(server.openai.responses.create(stream=True, **options))
    assert [event.sequence_number for event in received] == list(range(len(received)))
    assert [event.type for event in received[:2]] == ["response.created", "response.in_progress"]
    response = received[-1].response
    assert received[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        item_events = [event for event in received if getattr(event, "output_index", None) == index]
        assert (item_events[0].type, item_events[-1].type) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert item_events[-1].item == item
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in item_events if event.type.endswith(".delta")) == text
    return response


@whole_and_streamed
def test_reasoning_and_text(script, stream):
    response = respond(script, stream, instructions="Be brief.", store=False, metadata={"a": "b"})
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (REASONING, ANSWER)
    assert (response.status, response.instructions, response.metadata) == ("completed", "Be brief.", {"a": "b"})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert response.usage.input_tokens == script.chat(messages).usage.prompt_tokens


@whole_and_streamed
def test_a_limit_leaves_it_incomplete(script, stream):
    response = respond(script, stream, max_output_tokens=1, reasoning={"effort": "none"}, top_logprobs=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    (item,) = response.output
    assert (item.status, response.output_text) == ("incomplete", "It is ")
    assert [top.token for top in item.content[0].logprobs[0].top_logprobs] == ["It is ", "<tool_call>"]


@whole_and_streamed
def test_a_function_call_and_its_output(script, stream):
    response = respond(script, stream, tools=TOOLS, extra_body={"logit_bias": TO_CALL})
    call = response.output[-1]
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = respond(
        script, stream, tools=TOOLS, input=[{"role": "user", "content": "Hello"}, *response.output, result]
    )
    assert second.output_text == ANSWER
    # It is the prompt that chat makes of the same conversation.
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}]
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "reasoning_content": REASONING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Rain"},
    ]
    chat = script.chat(messages, tools=[{"type": "function", "function": WEATHER}])
    assert second.usage.input_tokens == chat.usage.prompt_tokens


def test_the_clients_helpers_parse_a_stream_and_send_its_items_back(script):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    with script.openai.responses.stream(model="any", input="Hello", text_format=Place, max_output_tokens=300) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Place)
    again = [*response.output, {"role": "user", "content": [{"type": "input_text", "text": "More"}]}]
    assert respond(script, False, input=again).output_text == ANSWER


def test_a_failure_is_an_error_event(script):
    with pytest.raises(openai.APIError):
        respond(script, True, extra_body={"logit_bias": TO_FAILURE})
    received = events(script.request(RESPONSES, {"input": "Hello", "stream": True, "logit_bias": TO_FAILURE}).data)
    openai.types.responses.ResponseErrorEvent.model_validate(received[-2])
    assert openai.types.responses.ResponseFailedEvent.model_validate(received[-1]).response.error.code == "server_error"
