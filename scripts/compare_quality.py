"""Quantise a model with lowbeam, llama.cpp and cortiq, score every file with `lowbeam eval`, and record the results.

Files that the record has already are left out, so a run that was stopped goes on. plot_quality.py draws the record.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .figures.lab import run

LLAMA_TYPES = ["Q4_0", "IQ4_XS", "Q4_K_M"]
BLR_BITS = ["0.55", "1", "2"]
# The windows of 512 tokens in llama.cpp's importance matrix.
IMATRIX_WINDOWS = 48


def recipes(args: argparse.Namespace, known: dict[str, Any]) -> Iterator[tuple[str, Path, list[list[object]]]]:
    """Each file's name, its path, and the commands that make it. Our sizes are those that llama.cpp's files got."""
    cmf, gguf, imatrix = (args.work / name for name in ("model.cmf", "model.gguf", "imatrix.gguf"))
    ours, tokens = [args.lowbeam, "convert", args.model, "-o", cmf], args.calibration_tokens
    calibrated = [*ours, "--calibrate", args.calibration, "--calibration-tokens", tokens]
    cortiq = [args.cortiq, "convert", "--model", args.model, "--output", cmf, "--quant"]
    for kind in LLAMA_TYPES:
        measure = [args.llama / "llama-imatrix", "-m", args.gguf, "-f", args.calibration, "-o", imatrix]
        first = [] if imatrix.exists() else [[*measure, "-c", 512, "--chunks", IMATRIX_WINDOWS, "--no-ppl"]]
        quantise = [args.llama / "llama-quantize", "--imatrix", imatrix, args.gguf, gguf, kind]
        yield f"llama.cpp {kind}", gguf, [*first, quantise]
    yield "cortiq q4tp", cmf, [[*cortiq, "q4tp"]]
    yield "lowbeam q4tp, no data", cmf, [ours]
    yield "lowbeam q4tp", cmf, [calibrated]
    for kind in LLAMA_TYPES:
        yield f"lowbeam size of {kind}", cmf, [[*calibrated, "--size", known[f"llama.cpp {kind}"]["bytes"]]]
    for bits in BLR_BITS:
        yield f"lowbeam blr {bits}", cmf, [[*calibrated, "--codec", "blr", "--bits", bits]]
        blr = [*cortiq, "blr", "--bpw", bits, "--blr-method"]
        yield f"cortiq blr {bits}, dual-svid", cmf, [[*blr, "dual-svid"]]
        yield f"cortiq blr {bits}, nvg", cmf, [[*blr, "nvg", "--calib", args.calibration, "--blr-fit-tokens", tokens]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.compare_quality", description=__doc__)
    parser.add_argument("name", help="the model's name in the record")
    for option, meaning in [
        ("--model", "a Hugging Face folder"),
        ("--gguf", "the same model as an f16 GGUF"),
        ("--calibration", "a text"),
        ("--test", "another text"),
        ("--llama", "the folder of llama-imatrix and llama-quantize"),
        ("--work", "a folder for this model's files"),
    ]:
        parser.add_argument(option, type=Path, required=True, help=meaning)
    parser.add_argument("--calibration-tokens", type=int, default=16_384)
    parser.add_argument("--only", default="", help="make only the files whose names contain this")
    parser.add_argument("--cortiq", default="cortiq")
    parser.add_argument("--lowbeam", default="target/release/lowbeam")
    parser.add_argument("--record", type=Path, default=Path("docs/quality.json"))
    args = parser.parse_args()
    os.environ["CMF_GPU"] = "0"
    args.work.mkdir(parents=True, exist_ok=True)
    record = json.loads(args.record.read_text()) if args.record.exists() else {}
    known = record.setdefault(args.name, {})
    for name, file, commands in recipes(args, known):
        if name in known or args.only not in name:
            continue
        start = time.monotonic()
        for command in commands:
            run(*command)
        print(f"{name}: made in {time.monotonic() - start:.0f} s", flush=True)
        scored = run(args.lowbeam, "eval", file, "--text", args.test, "--against", args.model, "--json")
        scores = json.loads(scored.stdout)
        kept = {key: float(f"{scores[key]:.4g}") for key in ("perplexity", "kl", "top1_agreement")}
        known[name] = {"bytes": file.stat().st_size} | kept
        partial = args.record.with_suffix(".partial")
        partial.write_text(json.dumps(record, indent=1) + "\n")
        partial.replace(args.record)


if __name__ == "__main__":
    main()
