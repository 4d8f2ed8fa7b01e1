"""Runs lowbeam and llama.cpp's tools, and takes medians over rounds in which they alternate."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PREFIX_TEST = "--serve --prefix 2000 -p 32 -n 16"


def run(*command: object) -> subprocess.CompletedProcess[str]:
    ended = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{' '.join(ended.args)} failed:\n{ended.stderr}")
    return ended


@dataclass
class Lab:
    lowbeam: Path
    llama: Path
    models: Path
    text: Path
    gpu: str
    threads: int
    rounds: int

    def model(self, label: str) -> str:
        """A label is a hub name, or the name of a GGUF file with spaces for some hyphens."""
        return label if "/" in label else str(self.models / f"{label.replace(' ', '-')}.gguf")

    def ours(self, command: str, *words: object, options: str = "") -> Any:
        return json.loads(run(self.lowbeam, command, *words, *options.split(), "--json").stdout)

    def on_cpu(self, *words: object, options: str) -> Any:
        return self.ours("bench", *words, "--device", "cpu", "--threads", self.threads, "-r", 1, options=options)

    def peer(self, tool: str, label: str, options: str) -> Any:
        return json.loads(run(self.llama / tool, "-m", self.model(label), "-t", self.threads, *options.split()).stdout)

    def medians(self, one_round: Callable[[], Sequence[float]]) -> list[float]:
        return [statistics.median(column) for column in zip(*(one_round() for _ in range(self.rounds)), strict=True)]

    def time_and_memory(self, *words: str) -> list[str]:
        """The cells for a command's seconds from start to exit and its peak memory, after one run to warm up."""
        command = [str(self.lowbeam), *words]

        def one_round() -> list[float]:
            began = time.perf_counter()
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            if child.returncode:
                raise SystemExit(f"{' '.join(command)} failed")
            return [time.perf_counter() - began, usage.ru_maxrss * 1024]

        one_round()
        seconds, peak = self.medians(one_round)
        return [f"{seconds:.2f} s", f"{peak / 1e6:,.0f} MB"]
