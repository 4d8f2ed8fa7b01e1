"""Reads and rewrites the Markdown tables that follow a line `<!-- figures: NAME -->`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Table:
    page: Path
    name: str

    def _find(self) -> re.Match[str]:
        found = re.search(rf"<!-- figures: {self.name} -->\n\|.*\n\|.*\n((?:\|.*\n)+)", self.page.read_text("utf-8"))
        if not found:
            raise SystemExit(f"{self.page} has no table after <!-- figures: {self.name} -->")
        return found

    def rows(self) -> list[list[str]]:
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in self._find()[1].splitlines()]

    def write(self, rows: list[list[str]]) -> None:
        found, body = self._find(), "".join(line(row) + "\n" for row in rows)
        draft = self.page.with_suffix(".tmp")
        draft.write_text(found.string[: found.start(1)] + body + found.string[found.end(1) :], "utf-8")
        draft.replace(self.page)


def line(cells: list[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def value(cell: str) -> float:
    return float(cell.replace(",", ""))


def speed(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:.1f}"


def ratio(ours: float, other: float) -> str:
    times = ours / other
    return f"{times:.{2 if times < 2 else 1}f}×"


def versus(ours: float, peer: float) -> list[str]:
    return [speed(ours), speed(peer), ratio(ours, peer)]


def caching(result: dict[str, Any]) -> list[str]:
    cold, cached = result["cold_first_token_ms"], result["first_token_ms"]["p50"]
    return [f"{speed(cold)} ms", f"{speed(cached)} ms", ratio(cold, cached)]
