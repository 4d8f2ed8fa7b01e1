#!/usr/bin/env python3
"""Measure what lookup gains on a rewrite and costs on free prose, and what a switch between two skills costs.

Two servers take turns, one with `--draft off`. Each figure is a median. Other options go to both.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

TEXT = (
    "The ferry to Grey Island leaves the old harbour every Monday at seven in the mornig. The crossing takes about two "
    "hours in calm wether, and a little longer when the wind comes from the west. Passengers may bring bicyles and "
    "dogs, but cars must stay on the mainland. Tickets are sold at the green kiosk besid the lighthouse, which opens "
    "half an hour before the boat leaves. On the island, a footpath leads from the pier to the vilage, where there is "
    "a bakery, a small musuem and an inn with six rooms. The last boat returns on Monday at five in the aftrenoon."
)
# Each with its temperature. Greedy prose soon repeats itself, which would flatter lookup.
PROMPTS = {
    "rewrite": (f"Rewrite the following text with its spelling mistakes corrected.\n\n{TEXT}", 0.0),
    "prose": ("Write a story about a lighthouse keeper who finds a message in a bottle.", 0.8),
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


def compare(name: str, urls: list[str], rounds: int) -> None:
    """The time of the first token, and so of the prompt, is left out."""
    speeds: list[list[float]] = [[], []]
    (prompt, temperature), texts = PROMPTS[name], []
    for turn in range(2 * rounds):
        side = (turn + turn // 2) % 2
        url = f"{urls[side]}/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature, "seed": turn // 2}
        _, (first, _), (whole, answer) = (post(url, max_tokens=count, **body) for count in (1, 1, 160))
        speeds[side].append((answer["usage"]["completion_tokens"] - 1) / (whole - first))
        texts.append(answer["choices"][0]["message"]["content"])
    assert texts[::2] == texts[1::2], "lookup changed an answer"
    ratio = statistics.median(on / off for off, on in zip(*speeds, strict=True))
    off, on = map(statistics.median, speeds)
    print(f"{name}: {off:.1f} tokens a second, {on:.1f} with lookup, ratio {ratio:.3f}\n{texts[0]}\n")


def switch(url: str) -> None:
    times = [post(f"{url}/v1/completions", model=name, prompt=[1], max_tokens=1)[0] for name in "aabb" * 100]
    switched, kept = (1000 * statistics.median(times[start::2]) for start in (0, 1))
    print(f"one token: {kept:.2f} ms with the last request's skill, {switched:.2f} ms with the other")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--skills", nargs=2, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--lowbeam", default="target/release/lowbeam")
    args, options = parser.parse_known_args()
    command = [args.lowbeam, "serve", args.model, *options]
    skills = [f"--skill={name}={path}" for name, path in zip("ab", args.skills or [], strict=False)]
    with serve([*command, "--draft", "off", *skills]) as off, serve([*command, "--draft", "lookup"]) as lookup:
        for name in PROMPTS:
            compare(name, [off, lookup], args.rounds)
        if skills:
            switch(off)


if __name__ == "__main__":
    main()
