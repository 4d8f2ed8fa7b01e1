"""Has each real client complete a turn with a tool call against a scripted model, and checks the server's log.

It needs Linux, Node.js, numpy and `ip`. The clients are installed under target/agents. Some call home whatever their
settings say, so they run in a network namespace that has only loopback, each with an empty environment and home folder.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import model
from .clients import CLIENTS, FILE, Launch, install
from .record import recording

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = ROOT / "target/agents"
RECORDED = ROOT / "crates/cli/tests/serve/recorded"
LEAST_CACHED = 0.9
TIMEOUT_SECONDS = 240


@contextlib.contextmanager
def serving(binary: Path, folder: Path, log: Path) -> Iterator[str]:
    with log.open("w") as file, subprocess.Popen([binary, "serve", folder, "--port", "0"], stderr=file) as server:
        try:
            while not (found := re.search(r"listening on (\S+)\n", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield found[1]
        finally:
            server.terminate()


def run_client(launch: Launch, home: Path) -> subprocess.CompletedProcess[str]:
    for name, text in (launch.files | {f"work/{FILE}": f"{model.SECRET}\n"}).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **launch.environment}
    command = ["timeout", "--kill-after=5", str(TIMEOUT_SECONDS), *launch.command]
    return subprocess.run(
        command, cwd=home / "work", env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def try_client(name: str, binary: Path, record: bool) -> bool:
    client = CLIENTS[name]
    requests: list[dict[str, Any]] = []
    # Codex does not set up its sandbox in the system's folder for temporary files.
    with tempfile.TemporaryDirectory(dir=INSTALLED) as scratch:
        folder = model.write(Path(scratch, "model"), client.tool, client.arguments)
        with serving(binary, folder, Path(scratch, "log")) as url, contextlib.ExitStack() as relays:
            url = relays.enter_context(recording(url, requests)) if record else url
            done = run_client(client.launch(INSTALLED, url), Path(scratch, "home"))
        log = Path(scratch, "log").read_text()

    lines = [dict(re.findall(r"(\w+)=(\w+)", line)) for line in log.splitlines() if " POST /v1/" in line]
    refused = sum(line["status"] != "200" for line in lines)
    # An agent may also ask for a title. The conversation's second turn is the longest prompt that got an answer.
    answers = [line for line in lines if line.get("finish") == "stop"]
    second = max(answers, key=lambda line: int(line["prompt_tokens"]), default={})
    cached, prompt = int(second.get("cached_tokens", 0)), int(second.get("prompt_tokens", 1))
    is_right = done.returncode == 0 and model.ANSWER in done.stdout and not refused and cached >= LEAST_CACHED * prompt
    summary = f"{len(lines)} requests, {refused} refused; second turn: {cached} of {prompt} tokens cached"
    print(f"{'ok' if is_right else 'FAILS':5} {name:21} {summary} ({cached / prompt:.1%})", flush=True)
    if not is_right:
        print(done.stdout[-2000:], done.stderr[-2000:], log[-4000:], sep="\n")
    elif record:
        (RECORDED / f"{name}.json").write_text(json.dumps(requests, separators=(",", ":")) + "\n")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.agents", description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"of {', '.join(CLIENTS)} [default: all]")
    parser.add_argument("--lowbeam", type=Path, default=ROOT / "target/debug/lowbeam", help="the binary")
    parser.add_argument(
        "--record", action="store_true", help="go through a relay, and renew the bodies that CI replays"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.clients) - CLIENTS.keys():
        parser.error(f"there is no client {', '.join(unknown)}")
    if not options.isolated:
        install(INSTALLED)
        isolate = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvp("unshare", [*isolate, sys.executable, "-m", "scripts.agents", "--isolated", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    names = options.clients or list(CLIENTS)
    sys.exit(not all([try_client(name, options.lowbeam.resolve(), options.record) for name in names]))


main()
