"""The processes that train together, of which there is one unless `accelerate launch` has started more."""

import math
import sys
import time

import accelerate
import torch
from torch import Tensor

# Routine lines of progress come at most this often.
PROGRESS_SECONDS = 5


class Group:
    """All must take the same decisions, so whatever depends on a clock or a signal goes through `largest`."""

    def __init__(self, *, only_cpu: bool) -> None:
        # The buffers never change.
        options = accelerate.DistributedDataParallelKwargs(broadcast_buffers=False)
        self.accelerator = accelerate.Accelerator(cpu=only_cpu, mixed_precision="no", kwargs_handlers=[options])
        self.device: torch.device = self.accelerator.device
        self.size: int = self.accelerator.num_processes
        self.rank: int = self.accelerator.process_index
        self._last_told = -math.inf

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all processes, one after another."""
        return self.accelerator.gather(rows)

    def largest(self, number: float) -> float:
        return float(self.gather(torch.tensor([float(number)], device=self.device)).max())

    def tell(self, line: str, *, is_routine: bool = False) -> None:
        if self.is_main and not (is_routine and time.monotonic() - self._last_told < PROGRESS_SECONDS):
            self._last_told = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    def seed(self, *numbers: int) -> None:
        """Seeds PyTorch differently in each process. A step's seed makes a resumed run draw the same windows."""
        torch.manual_seed(hash((*numbers, self.rank)))
