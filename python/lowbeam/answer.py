"""What a model has said."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Finish: TypeAlias = Literal[
    "end_of_text", "stop_string", "max_tokens", "context_full", "repetition", "cancelled", "failed"
]


@dataclass
class ToolCall:
    """A call that the model has made of one of the `tools`."""

    name: str
    arguments: str = ""
    """A JSON object, unless the answer was cut short."""


@dataclass
class Answer:
    """The model's answer to one prompt. `str` gives its text."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """The generated token ids, including the one that ended the answer."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probability of each token, if `logprobs` was asked for."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """The likeliest token ids at each position with their log-probabilities, if `logprobs` was asked for."""
    finish: Finish | None = None
    """Why it ended, once it has. The counts below are known from then on."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the prefix cache."""

    def __str__(self) -> str:
        return self.text

    def json(self) -> Any:
        """The text, parsed. With a schema it is whole and valid if `finish` is `end_of_text`."""
        return json.loads(self.text)

    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": _parse_arguments(call.arguments)}}
            for call in self.tool_calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if calls:
            message["tool_calls"] = calls
        return message


def _parse_arguments(arguments: str) -> Any:
    """The arguments of a call that was cut short stay text, and the model is shown them as they are."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
