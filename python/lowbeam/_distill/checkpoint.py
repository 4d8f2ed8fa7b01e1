"""The file from which an interrupted run resumes."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from ..errors import InvalidInputError


class Checkpoint:
    def __init__(self, path: Path, identity: dict[str, object]) -> None:
        """`identity` has what a run must share with the one that it resumes, under names for the user."""
        self.path = path
        self.identity = identity

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        remedy = "remove it to start again, or write to another file"
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            differences = [name for name, value in self.identity.items() if saved["identity"][name] != value]
        except (OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError):
            raise InvalidInputError(f"{self.path} is damaged, or is no checkpoint of lowbeam's; {remedy}") from None
        if differences:
            raise InvalidInputError(f"{self.path} is from a run with another {differences[0]}; {remedy}")
        state: dict[str, Any] = saved["state"]
        return state

    def save(self, state: dict[str, Any]) -> None:
        partial = self.path.with_name(f"{self.path.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save({"identity": self.identity, "state": state}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except RuntimeError as error:
            raise OSError(f"{self.path} cannot be written; is the disk full? ({error})") from None
        finally:
            partial.unlink(missing_ok=True)
