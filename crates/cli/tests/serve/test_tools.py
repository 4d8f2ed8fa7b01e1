"""Namespaces, custom tools, and the schemas that are promises."""

import json

import openai
import pytest
from harness import CHAT, HELLO, RESPONSES, Server, events, whole_and_streamed
from scripted import ARGUMENTS, TO_CALL, WEATHER
from scripts.agents import model

FUNCTION = {"type": "function", **WEATHER}
PATCH = '*** Begin\n+ "é" \\ <b>\n*** End'


def respond(server, stream, **options):
    reply = server.openai.responses.create(model="any", stream=stream, **{"input": HELLO} | options)
    return list(reply)[-1].response if stream else reply


@whole_and_streamed
def test_a_call_in_a_namespace_comes_back_with_it(script, stream):
    tools = [{"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [FUNCTION]}]
    call = respond(script, stream, tools=tools, extra_body={"logit_bias": TO_CALL}).output[-1]
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("sky", "weather", ARGUMENTS)


def test_tools_of_one_name_are_told_apart_by_their_namespaces(tiny):
    nothing = {"type": "function", "name": "now"}
    tools = [{"type": "namespace", "name": name, "description": "", "tools": [nothing]} for name in "ab"]
    for name in "ab":
        choice = {"type": "function", "name": "now", "namespace": name}
        options = {"max_output_tokens": 200, "temperature": 0}
        call = tiny.json(RESPONSES, {"input": "Hi", "tools": tools, "tool_choice": choice, "store": False} | options)
        assert (call["output"][-1]["namespace"], call["output"][-1]["name"]) == (name, "now")


@pytest.fixture(scope="module")
def patcher(tmp_path_factory):
    with Server(model.write(tmp_path_factory.mktemp("patcher") / "model", "patch", {"input": PATCH})) as server:
        yield server


@whole_and_streamed
def test_a_custom_tool_takes_free_text(patcher, stream):
    call = respond(patcher, stream, tools=[{"type": "custom", "name": "patch"}]).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": model.SECRET}
    assert respond(patcher, stream, input=[*HELLO, call.model_dump(), result]).output_text == model.ANSWER

    body = {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "patch"}}], "stream": stream}
    data = patcher.request(CHAT, body).data
    choices = [reply["choices"][0] for reply in (events(data) if stream else [json.loads(data)])]
    calls = [call for choice in choices for call in choice["delta" if stream else "message"].get("tool_calls", [])]
    assert (calls[0]["type"], "".join(call["custom"]["input"] for call in calls)) == ("custom", PATCH)


def test_a_custom_tools_regex_is_enforced_and_its_lark_grammar_is_named(patcher):
    def body(syntax, definition):
        tool = {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": syntax, "definition": definition},
        }
        return {"input": HELLO, "tools": [tool], "max_output_tokens": 300}

    assert patcher.ignored(RESPONSES, body("lark", "start: /.+/")) == {"tools[].format.lark"}
    assert patcher.json(RESPONSES, body("regex", r"\*\*\* Begin[\s\S]*"))["output"][-1]["input"] == PATCH
    assert patcher.json(RESPONSES, body("regex", "ab"))["output"][-1]["input"] == "ab"


def test_allowed_tools_narrow_the_choice(script):
    tools = [{"type": "function", "function": function} for function in (WEATHER, {"name": "now"})]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    prompts = [script.chat(tools=some, tool_choice=how) for some, how in [(tools, choice), (tools[:1], "required")]]
    assert prompts[0].choices[0].finish_reason == "tool_calls"
    assert prompts[0].usage.prompt_tokens == prompts[1].usage.prompt_tokens


def test_a_strict_call_that_breaks_what_no_mask_enforces_is_an_error_with_its_path(script):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "not": {"const": "Oslo"}}}}

    def body(strict, **more):
        function = {"name": "weather", "parameters": parameters, "strict": strict}
        return {
            "messages": HELLO,
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "required",
        } | more

    assert script.ignored(CHAT, body(False)) == {"schema.not"}
    error = script.json(CHAT, body(True), 500)["error"]
    assert error["code"] == "invalid_answer" and "/city" in error["message"]
    with pytest.raises(openai.APIError, match="/city"):
        list(script.chat(**body(True, stream=True)))
    assert script.json(CHAT, body(True, max_tokens=8))["choices"][0]["finish_reason"] == "length"


def test_an_answer_that_breaks_its_format_is_an_error_with_its_path(tiny):
    schema = {"type": "array", "items": {"const": None}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    body = {
        "messages": HELLO,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    response = tiny.request(CHAT, body)
    assert (response.status, response.getheader("lowbeam-ignored")) == (500, "schema.uniqueItems")
    assert "uniqueItems" in json.loads(response.data)["error"]["message"]


def test_a_stop_string_goes_with_a_json_format_and_never_passes_for_its_end(tiny):
    body = {"messages": HELLO, "guided_json": {"const": [None, True]}}
    whole = tiny.json(CHAT, body | {"stop": "Observation"})["choices"][0]
    assert (json.loads(whole["message"]["content"]), whole["finish_reason"]) == ([None, True], "stop")
    cut = tiny.json(CHAT, body | {"stop": "true"})["choices"][0]
    assert cut["message"]["content"].rstrip().endswith(",") and cut["finish_reason"] == "length"


def test_a_call_that_was_cut_short_can_be_sent_back(script):
    tools = [{"type": "function", "function": WEATHER}]
    cut = script.chat(tools=tools, logit_bias=TO_CALL, max_tokens=8).choices[0].message
    assert cut.tool_calls[0].function.arguments == '{"city": '
    messages = [*HELLO, cut.model_dump(), {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": "No JSON."}]
    prompt = script.json("/detokenize", script.json("/tokenize", {"messages": messages, "tools": tools}))["prompt"]
    assert '"arguments": {"city": }' in prompt and script.chat(messages, tools=tools).choices
