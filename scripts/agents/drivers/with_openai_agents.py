"""Asks the first argument through openai-agents, with a tool that reads the file in the second."""

import sys
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """The forecast for a city."""
    return Path(sys.argv[2]).read_text()


print(Runner.run_sync(Agent(name="Forecaster", tools=[weather]), sys.argv[1]).final_output)
