"""What a model has said."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Finish: TypeAlias = Literal[
    "end_of_text", "stop_string", "max_tokens", "context_full", "repetition", "cancelled", "failed"
]


@dataclass
class ToolCall:
    name: str
    arguments: str = ""
    """A JSON object, unless the answer was cut short."""


@dataclass
class Answer:
    """`str` gives its text."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """With the one that ended the answer."""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """These two have an entry for each token if `logprobs` was asked for."""
    finish: Finish | None = None
    """Why it ended, once it has. The counts below are known from then on."""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def __str__(self) -> str:
        return self.text

    def json(self) -> Any:
        """The text, parsed. With a schema it is whole and valid if `finish` is `end_of_text`."""
        return json.loads(self.text)

    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": _parsed(call.arguments)}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


def _parsed(arguments: str) -> Any:
    """Those of a call that was cut short stay text, and the model is shown them as they are."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
