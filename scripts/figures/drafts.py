"""What lookup gains on a rewrite and costs on free prose, and what a switch between two skills costs."""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import loras
from .lab import Lab
from .page import ratio, speed

MODEL = "SmolLM2-360M"
TEXT = (
    "The ferry to Grey Island leaves the old harbour every Monday at seven in the mornig. The crossing takes about two "
    "hours in calm wether, and a little longer when the wind comes from the west. Passengers may bring bicyles and "
    "dogs, but cars must stay on the mainland. Tickets are sold at the green kiosk besid the lighthouse, which opens "
    "half an hour before the boat leaves. On the island, a footpath leads from the pier to the vilage, where there is "
    "a bakery, a small musuem and an inn with six rooms. The last boat returns on Monday at five in the aftrenoon."
)
# Each with its temperature. Greedy prose soon repeats itself, which would flatter lookup.
PROMPTS = {
    "lookup on a rewrite": (f"Rewrite the following text with its spelling mistakes corrected.\n\n{TEXT}", 0.0),
    "lookup on prose": ("Write a story about a lighthouse keeper who finds a message in a bottle.", 0.8),
}


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[str]:
    with subprocess.Popen([*command, "--port", "0", "--deterministic"], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "listening on " not in log:
                line = server.stderr.readline() if server.stderr else ""
                assert line, log
                log += line
            yield log.split()[-1]
        finally:
            server.kill()


def post(url: str, **body: object) -> tuple[float, Any]:
    start = time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        answer = json.load(reply)
    return time.perf_counter() - start, answer


def lookup(case: str, urls: list[str], rounds: int) -> list[float]:
    """Both speeds, less the time of the first token, and the median of the rounds' ratios, which drift hardly moves."""
    speeds: list[list[float]] = [[], []]
    (prompt, temperature), texts = PROMPTS[case], []
    for turn in range(2 * rounds):
        side = (turn + turn // 2) % 2
        url = f"{urls[side]}/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature, "seed": turn // 2}
        _, (first, _), (whole, answer) = (post(url, max_tokens=count, **body) for count in (1, 1, 160))
        speeds[side].append((answer["usage"]["completion_tokens"] - 1) / (whole - first))
        texts.append(answer["choices"][0]["message"]["content"])
    assert texts[::2] == texts[1::2], "lookup changed an answer"
    return [statistics.median(each) for each in (*speeds, [on / off for off, on in zip(*speeds, strict=True)])]


def switch(url: str) -> list[float]:
    """Requests of one token a second: with the last request's skill, and with the other."""
    times = [post(f"{url}/v1/completions", model=name, prompt=[1], max_tokens=1)[0] for name in "aabb" * 100]
    return [1 / statistics.median(times[start::2]) for start in (1, 0)]


def drafts(lab: Lab, case: str) -> list[str]:
    command = [str(lab.lowbeam), "serve", lab.model(f"{MODEL} Q4_0"), "--cpu-isa=avx2", f"--threads={lab.threads}"]
    if case in PROMPTS:
        with serve([*command, "--draft", "off"]) as off, serve([*command, "--draft", "lookup"]) as on:
            before, after, times = lookup(case, [off, on], lab.rounds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            skills = [f"--skill={name}={loras.write(Path(folder, name), MODEL)}" for name in "ab"]
            with serve(command + skills) as url:
                before, after = switch(url)
        times = after / before
    return [speed(before), speed(after), ratio(times, 1)]
