"""The training loop.

Steps come in *rounds*. Within one, nothing is read back from the device, so the host runs ahead of a GPU. Between
them the clock and the loss are read, the learning rate is set, and the student is scored and saved when that is due.
"""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from .corpus import Corpus
from .group import Group
from .losses import top_kl, top_tokens, whole_kl
from .models import Models
from .settings import Settings
from .student import Student

GPU_STEPS_PER_ROUND = 8
# The weights' errors grow about as the root of the KL, and so does the default learning rate, up to this KL.
RATE_PER_ROOT_KL = 0.002
MAX_KL_FOR_RATE = 4.0
# The rate rises for so many steps, or for this share of the run if that is shorter. Then it falls as a cosine.
WARM_UP_STEPS = 50
WARM_UP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
# A sign's gradient is far smaller than Adam's usual epsilon.
ADAM_EPSILON = 1e-12
ADAM_BETAS = (0.9, 0.99)
# The held-out KL is taken after each such share of the run, if enough steps have passed to be worth its cost.
SCORING_SHARE = 0.1
MIN_STEPS_BETWEEN_SCORES = 10
CHECKPOINT_SECONDS = 120


@dataclass
class Progress:
    """What a run has done, over all the times that it was resumed."""

    first_kl: float
    best_kl: float
    # The seconds that the teacher wrote for, and those of training since.
    writing_seconds: float = 0.0
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    scored_at_step: int = 0
    scored_at_share: float = 0.0


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a round can end and be saved. A second signal interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in [signal.SIGINT, signal.SIGTERM]}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Trainer:
    def __init__(
        self, settings: Settings, group: Group, models: Models, student: Student, corpus: Corpus, batch: int
    ) -> None:
        self.settings = settings
        self.group = group
        self.models = models
        self.student = student
        self.corpus = corpus
        self.batch = batch
        # With several processes, this wrapper averages their gradients.
        self.shared_student = group.accelerator.prepare_model(student)
        self.optimizer = torch.optim.Adam(student.parameters(), betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)
        first_kl = self.held_out_kl()
        self.progress = Progress(first_kl=first_kl, best_kl=first_kl)
        # The parameters that had the least held-out KL, unless those are the file's own.
        self.best: dict[str, Tensor] | None = None

    def state(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "student": self.student.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "best": self.best,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        self.student.load_state_dict(state["student"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.best = state["best"]

    @torch.no_grad()
    def held_out_kl(self) -> float:
        weights = self.student()
        divergences = [
            whole_kl(self.models.teacher_logits(ids), self.models.student_logits(weights, ids)).mean()
            for ids in self.corpus.held_out.split(1)
        ]
        return self.group.largest(float(torch.stack(divergences).mean()))

    def train(self, save: Callable[[], None]) -> None:
        """Runs to the end of the time or the steps. After a signal it saves, and raises `KeyboardInterrupt`."""
        progress = self.progress
        began = time.monotonic() - progress.seconds
        saved_at = progress.seconds
        round_seconds = 0.0
        with _noting_signals() as signals:
            while self._share_done(round_seconds) < 1:
                round_began = time.monotonic()
                loss = self._run_round()
                round_seconds = self.group.largest(time.monotonic() - round_began)
                progress.seconds = self.group.largest(time.monotonic() - began)
                if self.group.largest(not math.isfinite(loss)):
                    self.group.tell("warning: the loss is no longer finite, so training ends; lower --learning-rate")
                    return
                self.group.tell(f"{self._position()}, training KL {loss:.4f}", is_routine=True)
                if self._is_score_due():
                    self._score()
                is_stopped = self.group.largest(len(signals))
                if is_stopped or progress.seconds - saved_at >= CHECKPOINT_SECONDS:
                    save()
                    saved_at = progress.seconds
                if is_stopped:
                    raise KeyboardInterrupt
                progress.seconds = self.group.largest(time.monotonic() - began)
        if progress.steps > progress.scored_at_step:
            self._score()

    def _share_done(self, more_seconds: float = 0.0) -> float:
        """That of the steps or of the time for training, whichever is greater."""
        progress = self.progress
        all_seconds = 60 * self.settings.minutes - progress.writing_seconds
        if all_seconds <= 0:
            return 1.0
        return max((progress.seconds + more_seconds) / all_seconds, progress.steps / (self.settings.steps or math.inf))

    def _learning_rate(self) -> float:
        default = RATE_PER_ROOT_KL * math.sqrt(min(max(self.progress.first_kl, 0), MAX_KL_FOR_RATE))
        share = self._share_done()
        warmth = min(1, max((self.progress.steps + 1) / WARM_UP_STEPS, share / WARM_UP_SHARE))
        return (self.settings.learning_rate or default) * warmth * (1 + math.cos(math.pi * share)) / 2

    def _run_round(self) -> float:
        """Returns its mean loss."""
        steps = 1 if self.group.device.type == "cpu" else GPU_STEPS_PER_ROUND
        if self.settings.steps:
            steps = min(steps, self.settings.steps - self.progress.steps)
        self.optimizer.param_groups[0]["lr"] = self._learning_rate()
        self.group.seed(self.settings.seed, self.progress.steps)
        return float(torch.stack([self._step() for _ in range(steps)]).mean())

    def _step(self) -> Tensor:
        ids = self.corpus.draw(self.batch, self.corpus.window)
        target = top_tokens(self.models.teacher_logits(ids))
        loss = top_kl(target, self.models.student_logits(self.shared_student(), ids))
        self.group.accelerator.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.student.clip_latents()
        self.progress.steps += 1
        self.progress.tokens += ids.numel() * self.group.size
        return loss.detach()

    def _is_score_due(self) -> bool:
        progress = self.progress
        has_enough_steps = progress.steps - progress.scored_at_step >= MIN_STEPS_BETWEEN_SCORES
        return has_enough_steps and self._share_done() - progress.scored_at_share >= SCORING_SHARE

    def _score(self) -> None:
        progress = self.progress
        kl = self.held_out_kl()
        progress.scored_at_step = progress.steps
        progress.scored_at_share = self._share_done()
        if kl < progress.best_kl:
            progress.best_kl = kl
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in self.student.state_dict().items()}
        self.group.tell(f"{self._position()}, held-out KL {kl:.4f}")

    def _position(self) -> str:
        progress = self.progress
        percent = min(100, 100 * self._share_done())
        return f"{percent:3.0f}%: step {progress.steps:,}, {progress.tokens:,} tokens in {progress.seconds:.0f} s"
