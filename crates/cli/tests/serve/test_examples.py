"""The examples of the README and the docs, run in a folder where tiny fixtures have the names that they use."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BINARY, ENVIRONMENT, FIXTURES, PATIENCE, ROOT, Server, lowbeam, skip_unless_ci

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the examples are for a POSIX shell")

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
COMMAND = re.compile(r"^(?:    )?((?:git diff \| |echo .* \| )?lowbeam (?!cluster|distill).*|curl .*)$", re.MULTILINE)
# These need a GPU, a hub, or minutes and gigabytes. Other tests run their like, and here only their options are
# checked.
UNRUNNABLE = re.compile(r"cuda|wgpu|\bane\b|--shape|--time|owner/name|--config")
# The fixture that stands in for each model that the examples name.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "hf/qwen3",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "images/smolvlm/hf",
    "photo.jpg": "images/pictures/formats/rotated.jpg",
    "openai-community/gpt2": "hf/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2": "encoders/bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "encoders/bert_reranker",
    "experts.gguf": "gguf/qwen3_moe-bf16.gguf",
    "owner/fine-tune": "lora/qwen3-plain",
    "adapters/law": "lora/qwen3-plain",
    "adapters/law-v2": "lora/qwen3-plain",
    "ollama": "ollama",
}


def blocks(page, language):
    """The page's fenced blocks of code in this language."""
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(page):
    """The commands in a page's blocks of code, except `cluster` and `distill`, which the Python package has."""
    indented = [line for line in PAGES[page].splitlines() if line.startswith("    ")]
    return [re.sub(" +# .*", "", line) for line in COMMAND.findall("\n".join(indented + blocks(page, "sh")))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name, fixture in STAND_INS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        copy = shutil.copy if name.endswith((".gguf", ".jpg")) else shutil.copytree
        copy(FIXTURES.parent / fixture, folder / name)
    assert lowbeam("convert", FIXTURES / "qwen3", "-o", folder / "model.cmf").returncode == 0
    skill_options = ["--from", folder / "adapters/law", "-o", folder / "code.skill.cmf"]
    assert lowbeam("skill", "create", folder / "model.cmf", *skill_options).returncode == 0
    # A file's format is told by its content, so one file can stand in for all of these.
    for name in ["base.cmf", "model.gguf", "big.gguf", "original.gguf", "chat.gguf", "coder.gguf"]:
        shutil.copy(folder / "model.cmf", folder / name)
    gemma = folder / "ollama/manifests/registry.ollama.ai/library/gemma3"
    shutil.copy(gemma / "tiny", gemma / "4b")
    for name in ["wiki.txt", "notes.txt"]:
        (folder / name).write_text(" ".join(map(str, range(300))))
    (folder / "sentences.txt").write_text("The ferry leaves.\nIt is late.\n")
    (folder / "questions.jsonl").write_text(json.dumps({"prompt": "Hello"}))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "model.cmf", "--name", "any", "--skill-folder", folder / "adapters") as server:
        yield server


def run(command, folder):
    path = {"PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    options = {"cwd": folder, "env": ENVIRONMENT | path, "timeout": PATIENCE}
    result = subprocess.run(command, input=b"Hello", capture_output=True, **options)
    assert result.returncode == 0, (command, result.stderr.decode())
    return result.stdout


@pytest.mark.parametrize("page", sorted(filter(commands, PAGES)))
def test_commands(page, folder, server, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setitem(ENVIRONMENT, "HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setitem(ENVIRONMENT, "OLLAMA_MODELS", str(folder / "ollama"))
    for command in commands(page):
        if UNRUNNABLE.search(command):
            assert b"Usage" in run(["sh", "-c", f"{command} --help"], folder)
        elif command.startswith("lowbeam serve"):
            with Server(*shlex.split(command.replace("--port 8080", ""))[2:]) as example_server:
                assert example_server.json("/health")["status"] == "ok"
        else:
            command = command.replace("lowbeam ps", f"lowbeam ps --url {server.url}")
            command = command.replace("8080", str(server.port)).replace("localhost", "127.0.0.1")
            run(["sh", "-c", command.replace("git diff", "cat").replace("curl", "curl --fail")], folder)


@pytest.mark.parametrize("page", ["server.md", "protocols.md"])
def test_the_client_in_python(page, folder, server):
    (example,) = blocks(page, "python")
    assert run([sys.executable, "-c", example.replace("8080", str(server.port))], folder).strip()


def test_rust_is_quoted_from_the_examples():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "crates/lowbeam/examples").glob("*.rs"))
    known = {line.strip() for line in source.splitlines()}
    quoted = {line.strip() for page in PAGES for block in blocks(page, "rust") for line in block.splitlines()}
    assert len(quoted) > 30 and not {line for line in quoted - known if not line.startswith("//")}


@pytest.mark.parametrize("name", ["ask", "tour"])
def test_the_examples_in_rust(name, folder):
    example = Path(BINARY).parent / "examples" / name
    if not example.exists():
        skip_unless_ci("only `cargo test --workspace` builds the library's examples")
    assert run([example], folder).strip()
