"""Each client: how it is installed, how it is pointed at a server, and the tool of its own that the model calls."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from shutil import copytree

NPM_PACKAGES = [
    "@openai/codex@0.177.4",
    "@anthropic-ai/claude-code@2.1.358",
    "opencode-ai@1.19.5",
    "ai@7.1.5",
    "@ai-sdk/openai@4.0.133",
    "zod@4.6.7",
]
PYTHON_PACKAGES = ["openai-agents==0.30.0", "anthropic==2.25.0"]

QUESTION = "What does the forecast say?"
# The file in the working folder that holds the secret.
FILE = "forecast.txt"
WEATHER = {"city": "Oslo"}


@dataclass
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # By their paths in the home folder.
    files: dict[str, str] = field(default_factory=dict)


@dataclass
class Client:
    tool: str
    arguments: dict[str, str]
    # From the folder of the installed clients and the server's URL.
    launch: Callable[[Path, str], Launch]


def install(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    copytree(Path(__file__).with_name("drivers"), folder, dirs_exist_ok=True)
    record = folder / "installed.txt"
    wanted = "\n".join(NPM_PACKAGES + PYTHON_PACKAGES)
    if record.exists() and record.read_text() == wanted:
        return
    subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *NPM_PACKAGES], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", *PYTHON_PACKAGES], check=True)
    record.write_text(wanted)


def _codex(folder: Path, url: str) -> Launch:
    config = f"""model = "local"
model_provider = "lowbeam"

[model_providers.lowbeam]
name = "lowbeam"
base_url = "{url}/v1"

[analytics]
enabled = false
"""
    command = [str(folder / "node_modules/.bin/codex"), "exec", "--skip-git-repo-check", QUESTION]
    return Launch(command, files={".codex/config.toml": config})


def _claude_code(folder: Path, url: str) -> Launch:
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "unused", "DISABLE_TELEMETRY": "1"}
    return Launch([str(folder / "node_modules/.bin/claude"), "--print", QUESTION], environment)


def _opencode(folder: Path, url: str) -> Launch:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"local": {}}}
    config = json.dumps({"model": "lowbeam/local", "provider": {"lowbeam": provider}})
    command = [str(folder / "node_modules/.bin/opencode"), "run", QUESTION]
    return Launch(command, files={".config/opencode/opencode.json": config})


def _driver(name: str) -> Callable[[Path, str], Launch]:
    def launch(folder: Path, url: str) -> Launch:
        interpreter = "node" if name.endswith(".mjs") else str(folder / "venv/bin/python")
        environment = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "unused")
        return Launch([interpreter, str(folder / name), QUESTION, FILE], environment | keys)

    return launch


CLIENTS = {
    "codex": Client("exec_command", {"cmd": f"cat {FILE}"}, _codex),
    "claude-code": Client("Bash", {"command": f"cat {FILE}"}, _claude_code),
    "opencode": Client("read", {"filePath": FILE}, _opencode),
    "openai-agents": Client("weather", WEATHER, _driver("with_openai_agents.py")),
    "anthropic-tool-runner": Client("weather", WEATHER, _driver("with_tool_runner.py")),
    "vercel-ai": Client("weather", WEATHER, _driver("with_vercel_ai.mjs")),
}
