"""The options of a distillation, which `command` describes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    model: Path
    teacher: Path
    output: Path
    text: Path | None
    write_tokens: int | None
    minutes: float
    steps: int | None
    batch: int | None
    window: int
    learning_rate: float | None
    device: str
    precision: str | None
    threads: int | None
    seed: int
    json: bool

    @property
    def checkpoint(self) -> Path:
        return self.output.with_name(f"{self.output.name}.checkpoint")
