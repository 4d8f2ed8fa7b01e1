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

PARAMETERS = {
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


def say(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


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
            *[QUESTION, say("assistant", "At noon.", reasoning_content="Hm.\n"), say("user", "And then?")],
            *[say("assistant", "", reasoning_content="\nLook it up.", tool_calls=[TIDE]), RESULT],
        ],
        "tools": TOOLS,
    },
    "reasoning inline": {"messages": [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nAt noon."), QUESTION]},
    "reasoning off": {"messages": [SYSTEM, QUESTION], "enable_thinking": False},
    "reasoning low": {"messages": [SYSTEM, QUESTION], "reasoning_effort": "low"},
}
# Qwen2.5's real template has a default system prompt, which Ollama keeps in the Modelfile. Qwen3.8's leaves reasoning
# in the content, and so shows it twice. QwQ's is the nearest to that of Qwen3 Thinking.
LEFT_OUT = {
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

    return {
        "ChatML": indexed("chatml", "{% for message in messages %}{{'<|im_start|>'"),
        "Gemma 3": indexed("gemma3-instruct"),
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
        "Qwen3.8": (ollama / "model/renderers/testdata/qwen38_chat_template.jinja").read_text(),
    }


def prompt_hash(template: str, conversation: Json) -> str | None:
    """There is none if the template refuses the conversation."""
    arguments = {"add_generation_prompt": True, "enable_thinking": True, **VARIABLES, **conversation}
    try:
        prompts, _ = render_jinja_template([arguments.pop("messages")], chat_template=template, **arguments)
    except jinja2.TemplateError:
        return None
    return hashlib.sha256(prompts[0].encode()).hexdigest()[:16]


def main() -> None:
    hashes: dict[str, dict[str, str | None]] = {}
    for family, template in real_templates(Path(sys.argv[1]), Path(sys.argv[2])).items():
        hashes[family] = {}
        for name, conversation in CONVERSATIONS.items():
            if name not in LEFT_OUT.get(family, []) and not (family in WITHOUT_TOOLS and "tools" in conversation):
                hashes[family][name] = prompt_hash(template, conversation)
    record = {"conversations": CONVERSATIONS, "variables": VARIABLES, "hashes": hashes}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name("family_templates.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
