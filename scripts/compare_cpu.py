#!/usr/bin/env python3
"""Time lowbeam and llama-bench on the same GGUF files, in alternation, and print a Markdown table of the medians."""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any


def run_json(command: list[str]) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return results


def measure(model: Path, args: argparse.Namespace, options: list[str]) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(list)
    tests = ["-p", "512", "-n", "128", "-r", "1"]
    for _ in range(args.rounds):
        ours = [args.lowbeam, "bench", str(model), "--device", "cpu", "--threads", str(args.threads), "--json"]
        for result in run_json(ours + tests + options):
            samples[result["test"]].append(result["tokens_per_second"])
            if result.get("bus_share"):
                samples["bus"].append(result["bus_share"])
        for result in run_json([args.llama_bench, "-m", str(model), "-t", str(args.threads), "-o", "json", *tests]):
            samples["peer pp512" if result["n_prompt"] else "peer tg128"].append(result["avg_ts"])
    return {name: statistics.median(values) for name, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, as --cpu-isa=avx2, go to lowbeam.")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--lowbeam", default="target/release/lowbeam")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args, options = parser.parse_known_args()
    print("| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio | Share of the bus |")
    print("| --- " * 8 + "|")
    for model in args.models:
        speeds = measure(model, args, options)
        cells = [model.stem]
        for test in ("pp512", "tg128"):
            ours, peer = speeds[test], speeds[f"peer {test}"]
            cells += [f"{ours:.0f}", f"{peer:.0f}", f"{ours / peer:.2f}×"]
        print(f"| {' | '.join(cells)} | {speeds['bus']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
