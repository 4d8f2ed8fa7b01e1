#!/usr/bin/env python3
"""Time lowbeam's server, over HTTP, and llama-batched-bench in alternation, and print a table of the medians."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

TOKENS = 128


def run_json(*command: object) -> Any:
    return json.loads(subprocess.run([str(word) for word in command], check=True, capture_output=True).stdout)


def measure(model: Path, args: argparse.Namespace) -> list[float]:
    """Our total and the peer's, then our decoding and the peer's."""
    common = [model, "-t", args.threads]
    lengths = ["-npp", TOKENS, "-ntg", TOKENS, "-npl", args.streams, "-c", 2 * TOKENS * args.streams]
    served = ["--device", "cpu", "--serve", "-b", args.streams, "-p", TOKENS, "-n", TOKENS, "-r", 1, "--json"]
    [ours] = run_json(args.lowbeam, "bench", *common, *served)
    peer = run_json(args.llama_batched_bench, "-m", *common, *lengths, "--output-format", "jsonl")
    return [ours["total_tokens_per_second"], peer["speed"], ours["decode_tokens_per_second"], peer["speed_tg"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-batched-bench", required=True)
    parser.add_argument("--lowbeam", default="target/release/lowbeam")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Model | Total | llama.cpp | Ratio | Decode | llama.cpp | Ratio |")
    print("| --- " * 7 + "|")
    for model in args.models:
        rounds = [measure(model, args) for _ in range(args.rounds)]
        speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
        cells = [f"{ours:.0f} | {peer:.0f} | {ours / peer:.2f}×" for ours, peer in (speeds[:2], speeds[2:])]
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
