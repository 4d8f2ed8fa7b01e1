"""Stored responses, and Anthropic's threads."""

import anthropic
import openai
import pytest
from harness import HELLO, whole_and_streamed
from scripted import ANSWER, TO_CALL, WEATHER

TOOLS = [{"type": "function", **WEATHER}]


def respond(client, stream=False, **options):
    reply = client.responses.create(model="any", stream=stream, **options)
    return list(reply)[-1].response if stream else reply


@whole_and_streamed
def test_a_response_goes_on_from_a_stored_one(script, stream):
    client = script.openai
    first = respond(
        client, stream, input="Hello", instructions="Be brief.", tools=TOOLS, extra_body={"logit_bias": TO_CALL}
    )
    assert client.responses.retrieve(first.id) == first
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain."}]
    whole = respond(client, input=[*HELLO, *(item.model_dump() for item in first.output), *result], store=False)

    second = respond(client, stream, input=result, previous_response_id=first.id)
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    referring = respond(client, input=[*HELLO, *references, *result])
    assert second.usage.input_tokens == referring.usage.input_tokens == whole.usage.input_tokens
    assert (second.previous_response_id, second.output_text) == (first.id, ANSWER)

    # Each holds all that led to it.
    client.responses.delete(first.id)
    third = respond(client, input="More", previous_response_id=second.id)
    assert third.usage.input_tokens > second.usage.input_tokens + len(ANSWER) // 8
    for gone in (first, whole):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="there is no response"):
            respond(client, input="More", previous_response_id=gone.id)


def test_a_stored_response_is_private_to_its_key(script):
    stored = respond(script.openai, input="Hello")
    other = script.openai.with_options(api_key="another")
    for attempt in [
        lambda: other.responses.retrieve(stored.id),
        lambda: other.responses.delete(stored.id),
        lambda: respond(other, input="More", previous_response_id=stored.id),
        lambda: respond(other, input=[*HELLO, {"type": "item_reference", "id": stored.output[0].id}]),
    ]:
        with pytest.raises(openai.APIStatusError, match="there is no"):
            attempt()
    script.json(f"/v1/responses/{stored.id}", status=404)
    assert script.openai.responses.retrieve(stored.id).output_text == ANSWER


def test_a_thread_keeps_its_system_prompt_its_tools_and_its_turns(script):
    def create(**options):
        return script.anthropic.beta.messages.create(model="any", max_tokens=50, **options)

    def prompt(message):
        return message.usage.input_tokens + message.usage.cache_read_input_tokens

    kept = {"system": "Be brief.", "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]}
    first = create(messages=HELLO, thread={"type": "create"}, **kept)
    second = create(messages=HELLO, thread={"type": "continue", "previous_message_id": first.id})
    whole = create(messages=[*HELLO, {"role": "assistant", "content": first.content}, *HELLO], **kept)
    assert prompt(second) == prompt(whole)

    with pytest.raises(anthropic.NotFoundError) as lost:
        create(messages=HELLO, thread={"type": "continue", "previous_message_id": whole.id})
    assert lost.value.body["error"]["details"] == {"error_code": "thread_not_found"}
