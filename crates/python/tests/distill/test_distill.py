"""`lowbeam distill` on tiny random models. It runs in this process, so that PyTorch is imported only once."""

import functools
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lowbeam
from lowbeam._distill import command, losses, trainer

ROOT = Path(__file__).parents[4]
FIXTURES = ROOT / "tests/fixtures"
LLAMA = FIXTURES / "hf/llama"
SMALL = ["--window", "32", "--batch", "4", "--threads", "1", "--device", "cpu", "--minutes", "1000", "--json"]


def cli(*arguments):
    return subprocess.run([sys.executable, "-m", "lowbeam", *arguments], capture_output=True, text=True, check=True)


def convert(source, folder, codec):
    model = folder / "student.cmf"
    cli("convert", source, "--threads", "1", "--codec", *codec.split(), "-o", model)
    return model


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """It is saved as Windows' Notepad would."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    lines = (f"In the year {index} there were {index * index} others who went over.\r\n" for index in range(40))
    path.write_bytes("".join(lines).encode("utf-16"))
    return path


@pytest.fixture(scope="module")
def blr(tmp_path_factory):
    return convert(LLAMA, tmp_path_factory.mktemp("blr"), "blr --bits 1")


@pytest.fixture
def distill(tmp_path, capsys):
    """Gives the report, or what was printed if the exit code is to be another than 0."""

    def distill(model, *options, teacher=LLAMA, output=tmp_path / "out.cmf", code=0):
        found = command.main([str(each) for each in [model, "--teacher", teacher, "-o", output, *SMALL, *options]])
        printed = capsys.readouterr()
        assert found == code, printed.err
        return printed.err if code else json.loads(printed.out)

    return distill


def test_signs_are_learned_and_eval_finds_the_gain(distill, blr, text, tmp_path):
    report = distill(blr, "--text", text, "--steps", 30, "--learning-rate", 0.02)
    output = tmp_path / "out.cmf"
    assert report["kl"] < 0.8 * report["kl_before"] and report["runtime_kl"] < 1e-4
    assert list(tmp_path.iterdir()) == [output] and output.stat().st_size == report["bytes"]

    scores = cli("eval", blr, output, "--text", text, "--against", LLAMA, "--windows", "1", "--device", "cpu", "--json")
    before, after = (json.loads(line)["kl"] for line in scores.stdout.splitlines())
    assert after < 0.9 * before

    def signs(model):
        files = lowbeam._native.Distillation(model, LLAMA, tmp_path / "unused.cmf")
        return files.terms("model.layers.0.mlp.up_proj.weight")[0][0].levels

    assert signs(output) != signs(blr)


@pytest.mark.parametrize(
    ("family", "codec"),
    [
        ("llama", "q1t"),
        ("qwen3", "trellis --bits 2"),
        ("phi3", "q1"),
        ("gemma3_wrapped", "vbit_ro --bits 3.5"),
        ("qwen3_moe", "q2tp"),
    ],
)
def test_the_kl_falls_and_lowbeam_agrees_with_the_trainer(distill, text, tmp_path, family, codec):
    teacher = FIXTURES / "hf" / family
    report = distill(convert(teacher, tmp_path, codec), "--text", text, "--steps", 8, teacher=teacher)
    assert report["kl"] < report["kl_before"] and report["runtime_kl"] < 2e-4


def test_a_run_on_the_teachers_text_resumes_as_if_it_had_not_stopped(distill, blr, text, tmp_path, monkeypatch):
    distill(blr, "--steps", 8, output=tmp_path / "whole.cmf")
    step = trainer.Trainer._step

    def interrupted_step(self):
        if self.progress.steps == 3:
            signal.raise_signal(signal.SIGINT)
        return step(self)

    monkeypatch.setattr(trainer.Trainer, "_step", interrupted_step)
    assert "the same command resumes" in distill(blr, "--steps", 8, code=130)
    assert not (tmp_path / "out.cmf").exists()
    assert "from a run with another text" in distill(blr, "--text", text, code=1)
    assert distill(blr, "--steps", 8)["steps"] == 8
    assert (tmp_path / "out.cmf").read_bytes() == (tmp_path / "whole.cmf").read_bytes()


def test_a_step_reads_nothing_back_from_the_device(distill, blr, text, monkeypatch):
    step = trainer.Trainer._step

    def watched_step(self):
        with monkeypatch.context() as patch:
            for name in ["__bool__", "__float__", "__int__", "tolist", "cpu"]:
                patch.setattr(torch.Tensor, name, functools.partialmethod(lambda _, name: pytest.fail(name), name))
            return step(self)

    monkeypatch.setattr(trainer.Trainer, "_step", watched_step)
    report = distill(blr, "--text", text, "--write-tokens", 64, "--steps", 3, "--precision", "bf16")
    assert report["kl"] < report["kl_before"]


def test_the_loss_is_torchs_kl_with_the_unlikely_tokens_as_one():
    teacher, student = 4 * torch.randn(2, 5, 100, generator=torch.Generator().manual_seed(0))
    exact = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in [teacher, student]))
    assert torch.allclose(losses.whole_kl(teacher, student), exact)
    assert float(losses.top_kl(losses.top_tokens(teacher), student)) == pytest.approx(float(exact.mean()), rel=1e-3)


def test_what_cannot_be_trained_is_refused_and_leaves_no_file(distill, blr, text, tmp_path):
    tuned = shutil.copytree(LLAMA, tmp_path / "tuned")
    weights = load_file(LLAMA / "model.safetensors")
    save_file(weights | {"model.norm.weight": 1.05 * weights["model.norm.weight"]}, tuned / "model.safetensors")
    gguf = FIXTURES / "gguf/llama-Q4_0.gguf"
    gpt2 = FIXTURES / "hf/gpt2"
    short = tmp_path / "short.txt"
    short.write_text("Too short.")
    cases = [
        (distill(gguf, code=1), "only CMF files"),
        (distill(blr, teacher=gguf, code=1), "as a Hugging Face folder"),
        (distill(blr, teacher=FIXTURES / "hf/qwen3", code=1), "not this model's source"),
        (distill(blr, teacher=tuned, code=1), "its model.norm.weight differs"),
        (distill(convert(LLAMA, tmp_path, "f16"), code=1), "only a quantised model"),
        (distill(convert(gpt2, tmp_path, "q4tp"), teacher=gpt2, code=1), "type gpt2 cannot be distilled"),
        (distill(blr, output=blr, code=2), "is the model itself"),
        (distill(blr, "--text", short, output=short, code=2), "is the text itself"),
        (distill(blr, output=tmp_path / "out.gguf", code=2), "writes CMF files"),
        (distill(blr, "--text", short, code=1), "give a longer one"),
        (distill(blr, "--text", text, "--steps", 2, "--learning-rate", 50, code=1), "did not lower the held-out KL"),
    ]
    for printed, words in cases:
        assert words in printed
    assert not list(tmp_path.glob("out*"))

    # A file whose norms have been trained still knows its teacher.
    distill(blr, "--text", text, "--steps", 2, output=tmp_path / "once.cmf")
    assert "distilled from another" in distill(tmp_path / "once.cmf", teacher=tuned, code=1)
    distill(tmp_path / "once.cmf", "--text", text, "--steps", 2)


def test_the_commands_of_the_docs_are_understood():
    page = (ROOT / "docs/distill.md").read_text(encoding="utf-8")
    examples = re.findall(r"^    .*lowbeam distill (.*)$", page, re.MULTILINE)
    assert examples and all(command.parser().parse_args(shlex.split(line)).teacher for line in examples)
