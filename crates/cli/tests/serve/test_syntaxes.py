"""Reasoning and calls in the syntaxes that are least like Qwen's, through each protocol and the command line."""

import json

import pytest
from harness import HELLO, Server, lowbeam
from scripted import ARGUMENTS, REASONING, WEATHER, write_reciter

TURNS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}{{ '\\n' }}{% endfor %}assistant"
)
# Each is a template's part for a call, and the tokens of an answer. Its last token ends it, and no more may be read.
SYNTAXES = {
    "gemma": (
        '{# <channel|> #}<|tool_call>call:{{ f.name }}{a:<|"|>{{ f.arguments.a }}<|"|>}<tool_call|>',
        ["<|channel>", "thought\n", REASONING, "<channel|>", "<|tool_call>", "call:weather{city:", '<|"|>']
        + ['Oslo<|"|>}', "<tool_call|>", "<|tool_response>"],
    ),
    "harmony": (
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
        ["<|channel|>", "analysis", "<|message|>", REASONING, "<|end|>", "<|start|>"]
        + ["assistant<|channel|>commentary to=functions.weather ", "<|constrain|>", "json<|message|>"]
        + [json.dumps(ARGUMENTS), "<|call|>"],
    ),
    "glm": (
        "{# <think> #}<tool_call>{{ f.name }}<arg_key>a</arg_key><arg_value>"
        "{{ f.arguments.a }}</arg_value></tool_call>",
        ["<think>", REASONING, "</think>", "<tool_call>", "weather", "<arg_key>", "city", "</arg_key>", "<arg_value>"]
        + ["Oslo", "</arg_value>", "</tool_call>", "<|observation|>"],
    ),
}


@pytest.fixture(scope="module", params=SYNTAXES)
def folder(request, tmp_path_factory):
    call, texts = SYNTAXES[request.param]
    markers = [text for text in texts if text.startswith("<")]
    folder = tmp_path_factory.mktemp(request.param)
    return write_reciter(folder, TURNS.replace("CALL", call), [*texts, "Too far."], markers)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--context", 1024) as server:
        yield server


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_chat(server, choice):
    choice = server.chat(tools=[{"type": "function", "function": WEATHER}], tool_choice=choice).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", REASONING)
    assert not choice.message.content
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)


def test_responses(server):
    tools = [{"type": "function", **WEATHER}]
    events = list(server.openai.responses.create(model="any", input=HELLO, tools=tools, stream=True))
    reasoning, call = events[-1].response.output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (REASONING, "weather", ARGUMENTS)


def test_messages(server):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    with server.anthropic.messages.stream(model="any", messages=HELLO, tools=tools, max_tokens=100) as stream:
        reasoning, call = stream.get_final_message().content
    assert (reasoning.thinking, call.name, call.input) == (REASONING, "weather", ARGUMENTS)


def test_run_keeps_reasoning_out_of_its_output(folder):
    run = lowbeam("run", folder, "Hello", "--device", "cpu", "--threads", 1)
    assert run.returncode == 0 and f"\n{REASONING}\n" in run.stderr, run.stderr
    assert REASONING not in run.stdout and "Too far." not in run.stdout + run.stderr
