"""Asks the first argument through Anthropic's tool runner, with a tool that reads the file in the second."""

import sys
from pathlib import Path

from anthropic import Anthropic, beta_tool


@beta_tool
def weather(city: str) -> str:
    """The forecast for a city."""
    return Path(sys.argv[2]).read_text()


runner = Anthropic().beta.messages.tool_runner(
    model="local", max_tokens=100, tools=[weather], messages=[{"role": "user", "content": sys.argv[1]}]
)
print(*(block.text for block in runner.until_done().content if block.type == "text"))
