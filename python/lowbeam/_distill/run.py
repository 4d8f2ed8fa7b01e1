"""A distillation from its files to its report."""

import hashlib
import json
import shlex
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .. import _native
from ..errors import InvalidInputError, LoadWarning, LowbeamError, ModelError, OutOfMemoryError
from ..model import Model
from .checkpoint import Checkpoint
from .corpus import Corpus, tokenize
from .group import Group
from .losses import whole_kl
from .models import Models
from .settings import Settings
from .student import Student
from .trainer import Progress, Trainer

GPU_BATCH = 16
WRITING_SHARE = 0.25
MAX_WRITTEN_TOKENS = 1 << 28
# lowbeam's reference back end and the trainer are compared on so many tokens. The trainer may round to bf16, but a
# tensor in a wrong place or a different forward pass gives a far greater KL than this.
COMPARED_TOKENS = 32
MAX_RUNTIME_KL = 0.03


def run(settings: Settings, files: _native.Distillation, text: str | None) -> None:
    # These are about how the libraries call each other, which a user cannot change.
    warnings.simplefilter("ignore", FutureWarning)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    group = Group(only_cpu=settings.device == "cpu")
    try:
        Run(settings, files, group).distil(text)
    except torch.OutOfMemoryError:
        raise OutOfMemoryError(
            "the GPU has too little memory; lower --batch or --window, or give --device cpu"
        ) from None
    finally:
        group.accelerator.state.destroy_process_group()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Run:
    def __init__(self, settings: Settings, files: _native.Distillation, group: Group) -> None:
        self.settings = settings
        self.files = files
        self.group = group
        device = group.device
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = settings.precision or ("bf16" if has_bf16 else "f32")
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.batch = settings.batch or (1 if device.type == "cpu" else GPU_BATCH)
        for note in files.notes:
            group.tell(f"note: {note}")
        group.tell(f"loading the models: {group.size} × {device.type}, in {precision}")
        self.corpus = Corpus(min(settings.window, files.context), files.bos, device)
        self.models = Models(files, device, dtype)
        torch.manual_seed(settings.seed)
        self.student = Student(files, self.models.weight_map.used_names, dtype).to(device)

    def distil(self, text: str | None) -> None:
        settings = self.settings
        identity: dict[str, object] = {
            "model": _digest(self.files.student_file),
            "text": text and hashlib.sha256(text.encode()).hexdigest(),
            "--window": self.corpus.window,
        }
        checkpoint = Checkpoint(settings.checkpoint, identity)
        saved = checkpoint.load()
        if text is not None:
            self._add_text(text)
        if self.group.is_main:
            self._check_against_runtime(self.files.student_file, "so this model cannot be distilled")

        self.group.accelerator.wait_for_everyone()
        began = time.monotonic()
        written = saved["written"] if saved else self._have_teacher_write(has_text=text is not None)
        writing_seconds = self.group.largest(time.monotonic() - began)
        self.corpus.add(written)
        trainer = Trainer(settings, self.group, self.models, self.student, self.corpus, self.batch)
        trainer.progress.writing_seconds = writing_seconds
        if saved:
            trainer.restore(saved.pop("trainer"))
            self.group.tell(f"resuming from {checkpoint.path} at step {trainer.progress.steps:,}")
        self.group.tell(
            f"held-out KL {trainer.progress.first_kl:.4f} before training, on {self.corpus.held_out.numel():,} tokens; "
            f"{len(self.corpus.tokens):,} are left to train on"
        )

        def save() -> None:
            if self.group.is_main:
                checkpoint.save({"written": written, "trainer": trainer.state()})

        trainer.train(save)
        if self.group.is_main:
            self._finish(trainer, save)

    def _add_text(self, text: str) -> None:
        tokens = tokenize(self.files, text)
        if len(tokens) and int(tokens.max()) >= self.models.config.vocab_size:
            raise InvalidInputError("the tokenizer gives tokens for this text that the model's embeddings lack")
        self.corpus.add(tokens)

    def _have_teacher_write(self, *, has_text: bool) -> Tensor:
        settings = self.settings
        if has_text and not settings.write_tokens:
            return torch.empty(0, dtype=torch.int32)
        max_tokens = min(settings.write_tokens or MAX_WRITTEN_TOKENS, MAX_WRITTEN_TOKENS)
        if settings.steps:
            max_tokens = min(max_tokens, settings.steps * self.batch * self.group.size * self.corpus.window)
        self.group.tell("the teacher writes a text")
        self.group.seed(settings.seed)
        return self.corpus.have_teacher_write(
            self.models, self.group, max_tokens, WRITING_SHARE * 60 * settings.minutes
        )

    @torch.no_grad()
    def _check_against_runtime(self, path: Path, consequence: str) -> float:
        """Fails unless lowbeam predicts from a file what the student does here, and returns their KL.

        That is the median over the positions, since rounding may send a few tokens to other experts.
        """
        length = min(COMPARED_TOKENS, self.corpus.window)
        ids = self.corpus.held_out[:1, :length]
        if not len(ids):
            self.group.seed(self.settings.seed)
            ids = self.models.sample(self.corpus.prompts(1, self.models), length)
        with warnings.catch_warnings(action="ignore", category=LoadWarning):
            model = Model(path, device="reference", context=length + 1, draft="off")
        expected = torch.from_numpy(model.logits(ids[0].tolist()))
        kl = float(whole_kl(expected, self.models.student_logits(self.student(), ids)[0].cpu()).median())
        if not kl < MAX_RUNTIME_KL:
            raise ModelError(f"lowbeam and transformers disagree on {path} by a KL of {kl:.3f}, {consequence}")
        # Rounding can take it just below 0.
        return max(kl, 0.0)

    def _finish(self, trainer: Trainer, save: Callable[[], None]) -> None:
        settings = self.settings
        progress = trainer.progress
        if trainer.best is None:
            settings.checkpoint.unlink(missing_ok=True)
            raise LowbeamError(
                f"{progress.steps:,} steps did not lower the held-out KL from {progress.first_kl:.4f}, so no file was "
                "written; give more --minutes, more text or a lower --learning-rate"
            )
        self.student.load_state_dict(trainer.best)
        try:
            self.student.store_in(self.files)
            size = self.files.write()
        except LowbeamError:
            # The same command can then write the file without training again.
            save()
            raise
        runtime_kl = self._check_against_runtime(settings.output, "so do not use that file")
        settings.checkpoint.unlink(missing_ok=True)
        self._report(progress, size, runtime_kl)

    def _report(self, progress: Progress, size: int, runtime_kl: float) -> None:
        output = self.settings.output
        seconds = progress.writing_seconds + progress.seconds
        held_out = self.corpus.held_out.numel()
        if self.settings.json:
            report = {
                "bytes": size,
                "kl_before": progress.first_kl,
                "kl": progress.best_kl,
                "held_out_tokens": held_out,
                "runtime_kl": runtime_kl,
                "steps": progress.steps,
                "tokens": progress.tokens,
                "seconds": seconds,
            }
            print(json.dumps(report))
            return
        print(f"wrote {output}: {size / 1e6:.1f} MB")
        print(f"trained for {progress.steps:,} steps, on {progress.tokens:,} tokens, in {seconds:.0f} s")
        print(f"KL from the teacher on {held_out:,} held-out tokens: {progress.first_kl:.4f} -> {progress.best_kl:.4f}")
        print(f"KL between lowbeam, on that file, and the trainer: {runtime_kl:.1g}")
        print(f"run it: lowbeam run {shlex.quote(str(output))}")
