#!/usr/bin/env python3
"""Pass lowbeam's limits under a cap on memory and time, and measure how it grows with ten times the work. For Linux.

Each refusal must be one error that names the limit. The server's limits are passed by its own tests.
"""

import argparse
import json
import os
import resource
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parents[1] / "tests/fixtures"
LLAMA = FIXTURES / "hf/llama"
MIB = 1 << 20
MEMORY, SECONDS = 2048 * MIB, 10

Arguments = list[object]


class Trials:
    def __init__(self, lowbeam: str, folder: Path) -> None:
        self.lowbeam, self.folder, self.count = lowbeam, folder, 0

    def run(self, arguments: Arguments, seconds: int = SECONDS) -> tuple[int, str, float, int]:
        """The exit code, stderr, the processor's seconds and the peak megabytes."""

        def cap() -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

        # A child of this process would start with its peak of memory.
        command = ["/usr/bin/time", "-f", "%U %S %M", self.lowbeam, *map(str, arguments)]
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        result = subprocess.run(command, preexec_fn=cap, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **quiet)
        said, _, usage = result.stderr.decode(errors="replace").rstrip().rpartition("\n")
        user, system, kilobytes = usage.split()
        return result.returncode, said, float(user) + float(system), int(kilobytes) // 1000

    def place(self) -> Path:
        self.count += 1
        return self.folder / str(self.count)

    def file(self, content: str | bytes, size: int = 0) -> Path:
        """With zeros up to `size`."""
        path = self.place()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.truncate(path, max(size, path.stat().st_size))
        return path

    def model(self, name: str, change: dict[str, Any] | Path, source: Path = LLAMA) -> Path:
        """A fixture with new keys in one of its files, or with another file."""
        folder = shutil.copytree(source, self.place())
        if isinstance(change, Path):
            change.replace(folder / name)
        else:
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
        return folder

    def gguf(self, tensors: int, keys: int, rest: bytes = b"", size: int = 0) -> Path:
        return self.file(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest, size)

    def deep_model(self, layers: int) -> Path:
        """Every layer is the fixture's first."""
        content = (LLAMA / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header, data = {}, bytearray()
        for name, tensor in json.loads(content[8:start]).items():
            copies = range(layers if "layers.0." in name else "layers." not in name and name != "__metadata__")
            for layer in copies:
                first, end = tensor["data_offsets"]
                offsets = {"data_offsets": [len(data), len(data) + end - first]}
                header[name.replace("layers.0.", f"layers.{layer}.")] = tensor | offsets
                data += content[start + first : start + end]
        listed = json.dumps(header).encode()
        weights = self.file(struct.pack("<Q", len(listed)) + listed + data)
        return self.model("model.safetensors", weights, self.model("config.json", {"num_hidden_layers": layers}))


def text(value: bytes) -> bytes:
    return struct.pack("<Q", len(value)) + value


def past_limits(t: Trials) -> Iterator[tuple[str, Arguments]]:
    for key in ["num_hidden_layers", "num_attention_heads", "head_dim", "hidden_size", "vocab_size"]:
        yield key, ["run", t.model("config.json", {key: 1 << 30}), "Hi"]
    for key in ["max_position_embeddings", "rope_theta", "rms_norm_eps"]:
        yield key, ["run", t.model("config.json", {key: 1 << 50}), "Hi"]
    for family, key in [("qwen3_moe", "num_experts"), ("qwen3_5", "linear_conv_kernel_dim")]:
        yield key, ["run", t.model("config.json", {key: 1 << 30}, FIXTURES / "hf" / family), "Hi"]
    yield "end tokens", ["run", t.model("config.json", {"eos_token_id": list(range(100_000))}), "Hi"]
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        yield f"size of {name}", ["run", t.model(name, t.file("{", 1 << 36)), "Hi"]
    yield "nesting of config.json", ["run", t.model("config.json", t.file('{"a":' * 100_000)), "Hi"]
    header = t.file(struct.pack("<Q", 1 << 35) + b"{", 1 << 36)
    yield "safetensors header", ["run", t.model("model.safetensors", header), "Hi"]

    yield "GGUF tensors", ["info", t.gguf(1 << 30, 0, size=1 << 36)]
    yield "GGUF keys", ["info", t.gguf(0, 1 << 30, size=1 << 36)]
    yield "GGUF array", ["info", t.gguf(0, 1, text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 35), 1 << 36)]
    yield "GGUF string", ["info", t.gguf(0, 1, text(b"k") + struct.pack("<IQ", 8, 1 << 35), 1 << 36)]
    yield "GGUF key's name", ["info", t.gguf(0, 1, struct.pack("<Q", 1 << 35), 1 << 36)]
    yield "GGUF tensor's name", ["info", t.gguf(1, 0, struct.pack("<Q", 1 << 35), 1 << 36)]
    nested = text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1 << 22) * 7
    yield "GGUF arrays of arrays", ["info", t.gguf(0, 1, nested, 1 << 36)]
    sections = struct.pack("<12Q", 128, 1 << 35, *[1 << 35, 0] * 5)
    yield "CMF header", ["info", t.file(b"CMF\x01" + struct.pack("<III", 2, 0, 0) + sections, 1 << 36)]

    bpe = json.loads((LLAMA / "tokenizer.json").read_text())["model"]
    split = {"type": "Split", "pattern": {"Regex": "a" * MIB}, "behavior": "Isolated", "invert": False}
    for name, change in [
        ("a token", {"model": bpe | {"vocab": bpe["vocab"] | {"a" * MIB: 383}}}),
        ("a token's id", {"model": bpe | {"vocab": bpe["vocab"] | {"aaaa": 1 << 31}}}),
        ("a tokenizer's pattern", {"pre_tokenizer": split}),
        ("a tokenizer's steps", {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 100_000}}),
    ]:
        yield name, ["run", t.model("tokenizer.json", change), "Hi"]
    for name, template in [
        ("a template's size", "a" * 2 * MIB),
        ("a template's loops", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        ("a template's recursion", "{% macro f(a) %}{{ f([a, a]) }}{% endmacro %}{{ f(1) }}"),
        ("a template's text", "{{ 'x' * 4000000000 }}"),
    ]:
        yield name, ["run", t.model("chat_template.jinja", t.file(template)), "Hi"]

    huge = t.file("a", 1 << 36)
    yield "a text", ["eval", LLAMA, "--text", huge]
    yield "messages", ["tokenize", LLAMA, "--messages", huge]
    yield "nesting of messages", ["tokenize", LLAMA, "--messages", t.file("[" * MIB)]
    yield "a batch", ["run", LLAMA, "--batch", huge]
    yield "a calibration text", ["convert", LLAMA, "-o", t.place(), "--calibrate", huge]
    yield "a prompt", ["run", LLAMA, "a b " * 30_000]
    yield "a schema", ["run", LLAMA, "Hi", "--json-schema", t.file(json.dumps({"enum": list(range(100_000))}))]
    yield "nesting of a schema", ["run", LLAMA, "Hi", "--json-schema", t.file('{"items":' * 100 + "{}" + "}" * 100)]
    yield "a grammar", ["run", LLAMA, "Hi", "--grammar", t.file("start: " + '"a" ' * 100_000)]
    yield "nesting of a grammar", ["run", LLAMA, "Hi", "--grammar", t.file(f'start: {"(" * 9999}"a"{")" * 9999}')]
    yield "a regex", ["run", LLAMA, "Hi", "--regex", "a" * 100_000]
    yield "stop strings", ["run", LLAMA, "Hi", *(f"--stop={number}" for number in range(1000))]
    for option in ["--context", "--threads", "--chunk", "--cache-tokens"]:
        yield option, ["run", LLAMA, "Hi", option, 1 << 40]
    for option in ["--sequences", "--queue"]:
        yield option, ["serve", LLAMA, "--port", 0, option, 1 << 40]
    for option in ["-p", "-n", "-r", "--batch", "--depth", "--verify"]:
        yield f"bench {option}", ["bench", LLAMA, option, 1 << 40]
    yield "devices", ["run", LLAMA, "Hi", "--device", ",".join(["cpu"] * 1000)]
    yield (
        "--calibration-tokens",
        ["convert", LLAMA, "-o", t.place(), "--calibrate=self", "--calibration-tokens", 1 << 40],
    )
    yield "a kernel's matrix", ["kernel", "emit", "gemv", "--target", "wgsl", "--rows", 1 << 40]


def work(t: Trials, scale: int) -> Iterator[tuple[str, Arguments]]:
    one = ["--device", "cpu", "--threads", 1]
    messages = t.file(json.dumps([{"role": "user", "content": "Hello there. " * 30_000 * scale}]))
    yield "bytes to tokenize, from 390,000", ["tokenize", LLAMA, "--messages", messages]
    yield "tokens of a prompt, from 2,048", ["bench", LLAMA, *one, "-p", 2048 * scale, "-n", 0, "-r", 1]
    yield "tensors, from 903", ["run", t.deep_model(100 * scale), "Hi", "-n", 1, *one]
    requests = "\n".join(json.dumps({"prompt": f"Question {number}"}) for number in range(2000 * scale))
    yield "requests, from 2,000", ["run", LLAMA, "--batch", t.file(requests), "-n", 4, *one]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowbeam", default="target/release/lowbeam")
    failures, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(parser.parse_args().lowbeam, Path(folder))
        for name, arguments in past_limits(trials):
            code, said, seconds, megabytes = trials.run(arguments)
            error = next((line for line in said.splitlines() if line.startswith("error: ")), said[-200:])
            print(f"{name:30} {seconds:5.2f} s {megabytes:5} MB  {error.replace(folder, '')[:170]}", flush=True)
            if code not in (1, 2) or not error.startswith("error: "):
                failures.append(name)
        for (name, usual), (_, tenfold) in zip(work(trials, 1), work(trials, 10), strict=True):
            results = [trials.run(arguments, 30 * SECONDS) for arguments in (usual, tenfold)]
            print(f"{name}:", " → ".join(f"{seconds:.2f} s, {megabytes} MB" for *_, seconds, megabytes in results))
            failures += [f"{name} ({said})" for code, said, *_ in results if code]
    print(f"{len(failures)} failed in {time.monotonic() - start:.0f} s", *failures, sep="\n")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
