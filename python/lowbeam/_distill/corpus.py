"""The tokens to train on and to judge by: a text's, the teacher's own, or both."""

import math
import time

import numpy
import torch
from torch import Tensor

from .. import _native
from ..errors import InvalidInputError
from .group import Group
from .models import Models

# A text is tokenized in pieces of at most so many characters, which end with a line where they can.
PIECE_CHARACTERS = 1 << 19
# A tenth of the windows is held out, but at least one and at most so many. Scoring them takes a CPU long.
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_WINDOWS = {"cpu": 4, "gpu": 32}
# The teacher continues so many tokens of a text, or half a window.
PROMPT_TOKENS = 32
# The windows that the teacher writes side by side: on a CUDA GPU as many as half its free memory holds, up to the
# second number, and elsewhere the first.
WRITTEN_WINDOWS = 16
MAX_WRITTEN_WINDOWS = 2048


def tokenize(files: _native.Distillation, text: str) -> Tensor:
    pieces = [numpy.empty(0, numpy.int32)]
    start = 0
    while start < len(text):
        limit = start + PIECE_CHARACTERS
        end = text.rfind("\n", start, limit) + 1 or limit
        pieces.append(numpy.frombuffer(files.encode(text[start:end]), numpy.int32))
        start = end
    return torch.from_numpy(numpy.concatenate(pieces))


class Corpus:
    """One run of tokens, from which windows are drawn at any offset, and some windows that are never trained on."""

    def __init__(self, window: int, bos: int | None, device: torch.device) -> None:
        self.window = window
        self.bos = bos
        self.tokens = torch.empty(0, dtype=torch.int32, device=device)
        self.held_out = torch.empty(0, window, dtype=torch.long, device=device)

    def add(self, tokens: Tensor) -> None:
        """The end of the first tokens that are added is held out."""
        tokens = tokens.to(self.tokens.device)
        if not len(self.held_out):
            windows = len(tokens) // self.window
            if windows < 2:
                raise InvalidInputError(
                    f"the text has {len(tokens)} tokens, but two windows take {2 * self.window}; "
                    "give a longer one, or lower --window"
                )
            most = MAX_HELD_OUT_WINDOWS["cpu" if tokens.is_cpu else "gpu"]
            split = len(tokens) - self.window * min(math.ceil(HELD_OUT_SHARE * windows), most)
            self.held_out = self._with_bos(tokens[split:].view(-1, self.window))
            tokens = tokens[:split]
        self.tokens = torch.cat([self.tokens, tokens])

    def draw(self, count: int, length: int) -> Tensor:
        """`[count, length]` tokens, from random places."""
        device = self.tokens.device
        starts = torch.randint(len(self.tokens) - length + 1, (count, 1), device=device)
        return self._with_bos(self.tokens[starts + torch.arange(length, device=device)])

    def _with_bos(self, windows: Tensor) -> Tensor:
        windows = windows.long()
        if self.bos is not None:
            windows[:, 0].fill_(self.bos)
        return windows

    def have_teacher_write(self, models: Models, group: Group, max_tokens: int, seconds: float) -> Tensor:
        """Returns at least two new windows, on the host. Each continues some of the tokens so far, if there are any."""
        wanted = max(2, math.ceil(max_tokens / self.window))
        batch = min(self._windows_at_once(models), math.ceil(wanted / group.size))
        batch = -int(group.largest(-batch))
        began = time.monotonic()
        rounds: list[Tensor] = []
        written = 0
        while written < wanted:
            rounds.append(group.gather(models.sample(self.prompts(batch, models), self.window).int()).cpu())
            written += len(rounds[-1])
            elapsed = group.largest(time.monotonic() - began)
            group.tell(f"writing a text: {written * self.window:,} tokens in {elapsed:.0f} s", is_routine=True)
            if elapsed + elapsed / len(rounds) > seconds and written >= 2:
                break
        return torch.cat(rounds)[:wanted].flatten()

    def prompts(self, count: int, models: Models) -> Tensor:
        """The starts of windows for the teacher to write."""
        if len(self.tokens):
            return self.draw(count, min(PROMPT_TOKENS, self.window // 2))
        # Vocabularies put their common tokens first.
        common_tokens = math.ceil(models.config.vocab_size / 4)
        length = 1 if self.bos is None else 2
        return self._with_bos(torch.randint(common_tokens, (count, length), device=models.device))

    def _windows_at_once(self, models: Models) -> int:
        if models.device.type != "cuda":
            return WRITTEN_WINDOWS
        # A token's keys and values are seldom wider than the model.
        token_bytes = 2 * models.config.num_hidden_layers * models.config.hidden_size * models.dtype.itemsize
        free_bytes, _ = torch.cuda.mem_get_info(models.device)
        return max(1, min(free_bytes // 2 // (token_bytes * self.window), MAX_WRITTEN_WINDOWS))
