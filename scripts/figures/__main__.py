"""Measures the named tables of docs/performance.md again, and writes each row there as it ends.

A row's first cells say what to measure, so to add a figure, add a row. `headline` measures nothing: it renews the
README's table and the chart.
"""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import cpu, gpu
from .drafts import drafts
from .headline import headline
from .lab import Lab
from .page import ROOT, Table, line

TABLES: dict[str, Callable[..., list[str]]] = {
    **{isa: partial(cpu.beside_peer, isa, "-p 512 -n 128") for isa in ("avx2", "avx512", "amx")},
    "families": partial(cpu.beside_peer, "avx2", "-p 256 -n 64"),
    "low_bit": partial(cpu.beside_peer, "avx512", "-p 256 -n 64"),
    **{row.__name__: row for row in (cpu.codecs, cpu.start, cpu.serving, cpu.perplexity, drafts)},
    **{row.__name__: row for row in (gpu.decode, gpu.prefill, gpu.types, gpu.vulkan, gpu.vulkan_options)},
    **{row.__name__: row for row in (gpu.streams, gpu.costs, gpu.tuning, gpu.moe_families, gpu.experts, gpu.gpu_start)},
    "determinism": gpu.costs,
}


def renew(table: Table, lab: Lab, only: str) -> None:
    measure, rows = TABLES[table.name], table.rows()
    labels = len(inspect.signature(measure).parameters) - 1
    for row in rows:
        if only in line(row[:labels]):
            row[labels:] = measure(lab, *(label.replace("`", "") for label in row[:labels]))
            print(line(row), flush=True)
            table.write(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.figures", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*TABLES, "headline"])
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose labels have this")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    parser.add_argument("--lowbeam", type=Path, default=ROOT / "target/release/lowbeam")
    parser.add_argument("--llama", type=Path, default=Path(), help="the folder of llama.cpp's tools")
    parser.add_argument("--models", type=Path, default=Path(), help="the folder of GGUF files")
    parser.add_argument("--text", type=Path, default=Path("test.txt"), help="for perplexity")
    parser.add_argument("--gpu", default="cuda", metavar="DEVICE")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    lab = Lab(args.lowbeam.resolve(), args.llama.resolve(), args.models, args.text, args.gpu, args.threads, args.rounds)
    for name in args.tables:
        if name == "headline":
            headline(args.page)
        else:
            renew(Table(args.page, name), lab, args.only)


main()
