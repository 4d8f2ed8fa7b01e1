"""The command line. PyTorch takes seconds to import, so the options and the files are checked before that."""

import argparse
import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import _native
from ..errors import InvalidOptionError, LowbeamError
from .settings import Settings

MIN_WINDOW = 8
MAX_COUNT = 1 << 40
INTERRUPTED_EXIT_CODE = 130


def _count_from(least: int, most: int = MAX_COUNT) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return count


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be over 0")
    return float(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lowbeam distill",
        usage="%(prog)s MODEL --teacher ORIGINAL -o FILE [options]",
        description="Recover a low-bit CMF model by training it against its original. "
        "If it is interrupted, the same command resumes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    count = _count_from(1)
    add("model", type=Path, metavar="MODEL", help="a CMF file from `lowbeam convert`")
    add("--teacher", type=Path, required=True, metavar="ORIGINAL", help="its source: a hub name or a folder")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the CMF file to write")
    add("--text", type=Path, metavar="FILE", help="a text to train on [default: the teacher writes one]")
    add(
        "--write-tokens",
        type=count,
        metavar="N",
        help="the most tokens that the teacher writes, in a quarter of the time; with --text, it continues that",
    )
    add("--minutes", type=positive, default=10.0, metavar="M", help="the time for writing and training [default: 10]")
    add("--steps", type=count, metavar="N", help="end after so many steps, if that is sooner")
    add("--batch", type=count, metavar="N", help="windows a step on each device [default: 16 on a GPU, 1 on the CPU]")
    add("--window", type=_count_from(MIN_WINDOW), default=512, metavar="N", help="tokens a window [default: 512]")
    add("--learning-rate", type=positive, metavar="R", help="[default: 0.002 times the root of the first KL]")
    add("--device", choices=["auto", "cpu"], default="auto", help="auto takes a GPU if PyTorch has one")
    add("--precision", choices=["bf16", "f32"], help="of the matmuls [default: bf16 on a GPU that has it]")
    add("-t", "--threads", type=_count_from(1, 1024), metavar="N", help="CPU threads")
    add("--seed", type=_count_from(0), default=0, metavar="N", help="[default: 0]")
    add("--json", action="store_true", help="print the report as JSON")
    return parser


def main(arguments: Sequence[str]) -> int:
    """Returns the exit code, which is 2 for wrong usage and 1 for any other error."""
    settings = Settings(**vars(parser().parse_args(arguments)))
    try:
        for package in ["torch", "transformers", "accelerate"]:
            if not importlib.util.find_spec(package):
                raise LowbeamError(f"{package} is not installed; install lowbeam with its `train` extra")
        text = None
        if settings.text:
            if settings.output.exists() and settings.text.exists() and settings.output.samefile(settings.text):
                raise InvalidOptionError(f"{settings.output} is the text itself; write to another file")
            text = _native.read_text(settings.text)
        files = _native.Distillation(settings.model, settings.teacher, settings.output)
        from .run import run

        run(settings, files, text)
    except (LowbeamError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidOptionError) else 1
    except KeyboardInterrupt:
        if settings.checkpoint.exists():
            print(f"stopped; the same command resumes from {settings.checkpoint}", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    return 0
