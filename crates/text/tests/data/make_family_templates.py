#!/usr/bin/env python3
"""Writes family_templates.json: what the families' real chat templates make of some conversations, in transformers.

    ./make_family_templates.py LLAMA_CPP OLLAMA

The real templates are in the source trees of those two. Only a hash of each prompt is recorded.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

PARAMETERS: Json = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Its name. ", "enum": ["Åbo", "Kiel"]},
        "days": {"type": ["integer", "null"], "minimum": 1},
    },
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "The <high> tide.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
# Gemma 4 and gpt-oss translate a schema to a notation of their own, so these have a field of every kind.
PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "Name": {"type": "string"}}, "required": ["x"]}
FIELDS = {
    "unit": {"type": "string", "enum": ["m", "ft"], "default": "m"},
    "note": {"type": "string", "nullable": True, "default": ""},
    "exact": {"type": "boolean", "default": False},
    "hours": {"type": "array", "items": {"type": "integer", "minimum": 0}, "description": "From midnight."},
    "tags": {"type": "array", "items": {"type": ["string", "null"]}, "nullable": True},
    "route": {"type": "array", "items": PLACE},
    "rest": {"type": "array"},
    "place": PLACE,
    "extra": {"type": "object", "additionalProperties": False},
    "depth": {"oneOf": [{"type": "number", "description": "Metres.", "default": 1}, PLACE], "default": "low"},
}
SCHEMA = {**PARAMETERS, "properties": PARAMETERS["properties"] | FIELDS}
DETAILED_TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock", "description": "The time."}},
]


def say(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def thinking(text: str) -> Json:
    """gpt-oss has a name of its own for the reasoning."""
    return {"reasoning_content": text, "thinking": text}


def call(name: str, **arguments: Any) -> Json:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM = say("system", "Be brief. ")
QUESTION = say("user", " When is the tide?\n")
TIDE = call("tide", port="Åbo", days=2, exact=True, units={"height": ["m"]})
RESULT = say("tool", 'At "noon".')
CONVERSATIONS: dict[str, Json] = {
    "plain": {"messages": [QUESTION]},
    "system": {"messages": [SYSTEM, QUESTION]},
    "turns": {"messages": [QUESTION, say("assistant", "At noon. "), say("user", "And then?")]},
    "answered": {"messages": [SYSTEM, QUESTION, say("assistant", "At noon.")], "add_generation_prompt": False},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "tools call": {"messages": [SYSTEM, QUESTION, say("assistant", "", tool_calls=[TIDE]), RESULT], "tools": TOOLS},
    "tools calls": {
        "messages": [
            *[SYSTEM, QUESTION, say("assistant", "I will look.", tool_calls=[TIDE, call("clock")]), RESULT, RESULT],
            *[say("assistant", "At noon."), say("user", "Thanks.")],
        ],
        "tools": TOOLS,
    },
    "reasoning": {
        "messages": [
            *[QUESTION, say("assistant", "At noon.", **thinking("Hm.\n")), say("user", "And then?")],
            *[say("assistant", "", **thinking("\nLook it up."), tool_calls=[TIDE]), RESULT],
        ],
        "tools": TOOLS,
    },
    "reasoning inline": {"messages": [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nAt noon."), QUESTION]},
    "reasoning off": {"messages": [SYSTEM, QUESTION], "enable_thinking": False},
    "reasoning low": {"messages": [SYSTEM, QUESTION], "reasoning_effort": "low"},
}
WITH_TOOLS = [name for name, conversation in CONVERSATIONS.items() if "tools" in conversation]
DETAILED = {
    f"{name} detailed": {**CONVERSATIONS[name], "tools": DETAILED_TOOLS, "enable_thinking": True} for name in WITH_TOOLS
}
WITH_OWN_NOTATION = ["Gemma 4", "Gemma 4 E2B and E4B", "gpt-oss"]
# Qwen2.5's real template has a default system prompt, which Ollama keeps in the Modelfile. Qwen3.8's leaves reasoning
# in the content, and so shows it twice. QwQ's is the nearest to that of Qwen3 Thinking. That of gpt-oss fails on a
# tool with no description.
LEFT_OUT = {
    "gpt-oss": WITH_TOOLS,
    "Qwen2.5": ["plain", "turns", "tools", "reasoning", "reasoning inline"],
    "Qwen3.8": ["reasoning inline"],
    "Qwen3 Thinking": ["answered", "tools", "reasoning", "reasoning off"],
}
WITHOUT_TOOLS = ["ChatML", "Gemma 3", "Llama 2", "Llama 3", "Mistral 7B", "Zephyr"]
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "date_string": "01 May 2026"}


def real_templates(llama_cpp: Path, ollama: Path) -> dict[str, str]:
    index = json.loads((ollama / "template/index.json").read_text())

    def indexed(name: str, start: str = "") -> str:
        templates = [entry["template"] for entry in index if entry["name"] == name]
        return next(template for template in templates if template.startswith(start))

    def published(name: str) -> str:
        return (llama_cpp / f"models/templates/{name}.jinja").read_text()

    def rendered(name: str) -> str:
        return (ollama / "model/renderers/testdata" / name).read_text()

    return {
        "ChatML": indexed("chatml", "{% for message in messages %}{{'<|im_start|>'"),
        "Gemma 3": indexed("gemma3-instruct"),
        "Gemma 4": rendered("gemma4_31b_chat_template.jinja2"),
        "Gemma 4 E2B and E4B": rendered("gemma4_e2b_chat_template.jinja2"),
        "gpt-oss": published("openai-gpt-oss-120b").replace('strftime_now("%Y-%m-%d")', "date_string"),
        "Llama 2": indexed("llama2-chat"),
        "Llama 3": indexed("llama3-instruct"),
        "Llama 3.1": published("meta-llama-Llama-3.1-8B-Instruct"),
        "Mistral 7B": indexed("mistral-instruct"),
        "Zephyr": indexed("zephyr"),
        "Qwen2.5": published("Qwen-Qwen2.5-7B-Instruct"),
        "Qwen3": published("Qwen-Qwen3-0.6B"),
        "Qwen3 Thinking": published("Qwen-QwQ-32B"),
        "Qwen3-Coder": published("Qwen3-Coder"),
        "Qwen3.5": published("Qwen3.5-4B"),
        "Qwen3.8": rendered("qwen38_chat_template.jinja"),
    }


def prompt_hash(template: str, conversation: Json, reasons_by_default: bool) -> str | None:
    """There is none if the template refuses the conversation."""
    arguments = {"add_generation_prompt": True, "enable_thinking": reasons_by_default, **VARIABLES, **conversation}
    try:
        prompts, _ = render_jinja_template([arguments.pop("messages")], chat_template=template, **arguments)
    except jinja2.TemplateError:
        return None
    return hashlib.sha256(prompts[0].encode()).hexdigest()[:16]


def main() -> None:
    hashes: dict[str, dict[str, str | None]] = {}
    for family, template in real_templates(Path(sys.argv[1]), Path(sys.argv[2])).items():
        hashes[family] = {}
        for name, conversation in (CONVERSATIONS | (DETAILED if family in WITH_OWN_NOTATION else {})).items():
            if name not in LEFT_OUT.get(family, []) and not (family in WITHOUT_TOOLS and "tools" in conversation):
                hashes[family][name] = prompt_hash(template, conversation, not family.startswith("Gemma 4"))
    record = {"conversations": CONVERSATIONS | DETAILED, "variables": VARIABLES, "hashes": hashes}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name("family_templates.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
