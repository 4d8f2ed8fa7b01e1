"""The GPU's tables. Each function takes the labels that begin a row, and gives the rest of the row.

llama.cpp's speeds count as labels, since it does not run here.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from . import loras
from .lab import PREFIX_TEST, Lab
from .page import caching, ratio, speed, value


def bench(lab: Lab, shape: str, codec: str, options: str, device: str = "") -> Any:
    words = ["--shape", shape, "--codec", codec, "--device", device or lab.gpu, "-r", lab.rounds]
    return lab.ours("bench", *words, options=options)


def against(result: dict[str, float], peer: str) -> list[str]:
    ours = result["tokens_per_second"]
    return [speed(ours), ratio(ours, value(peer)) if peer else ""]


def decode(lab: Lab, shape: str, codec: str, options: str, peer: str) -> list[str]:
    [result] = bench(lab, shape, codec, f"-p 0 {options}")
    return [*against(result, peer), f"{result['bus_share']:.0%}"]


def prefill(lab: Lab, shape: str, codec: str, tokens: str, peer: str) -> list[str]:
    [result] = bench(lab, shape, codec, f"-n 0 -p {value(tokens):.0f}")
    return [*against(result, peer), f"{result['gflops'] / 1000:.0f}"]


def moe_families(lab: Lab, shape: str, codec: str) -> list[str]:
    return both_phases(lab, shape, codec, prompt_tokens=4096)


def experts(lab: Lab, model: str, options: str, peer_prefill: str, peer_decode: str) -> list[str]:
    prompt, tokens = lab.ours("bench", lab.model(model), "-p", 4096, "-n", 128, "-r", lab.rounds, options=options)
    shares = tokens["experts"]
    bandwidths = [f"{(shares[f'{who}_bytes_per_second'] or 0) / 1e9:.0f}" for who in ("link", "cpu")]
    return [*against(prompt, peer_prefill), *against(tokens, peer_decode), f"{shares['hit_rate']:.0%}", *bandwidths]


def gpu_start(lab: Lab, model: str, options: str, _peer: str) -> list[str]:
    return lab.time_and_memory("logits", lab.model(model), "--ids", "1,2,3,4,5,6,7,8", *options.split())


def vulkan(lab: Lab, shape: str, codec: str, peer_prefill: str, peer_decode: str) -> list[str]:
    prompt, tokens = bench(lab, shape, codec, "-p 512 -n 128", "wgpu")
    return [*against(prompt, peer_prefill), *against(tokens, peer_decode), f"{tokens['bus_share']:.0%}"]


def vulkan_options(lab: Lab, shape: str, codec: str, options: str) -> list[str]:
    [result] = bench(lab, shape, codec, options, "wgpu")
    return [speed(result["tokens_per_second"])]


def types(lab: Lab, shape: str, codec: str) -> list[str]:
    return both_phases(lab, shape, codec, prompt_tokens=512)


def both_phases(lab: Lab, shape: str, codec: str, prompt_tokens: int) -> list[str]:
    prompt, tokens = bench(lab, shape, codec, f"-p {prompt_tokens} -n 128")
    return [speed(prompt["tokens_per_second"]), speed(tokens["tokens_per_second"]), f"{tokens['bus_share']:.0%}"]


def streams(lab: Lab, shape: str, codec: str) -> list[str]:
    [many], [prefix] = (bench(lab, shape, codec, options) for options in ("--serve -b 32", PREFIX_TEST))
    speeds = [speed(many[f"{kind}_tokens_per_second"]) for kind in ("total", "decode")]
    return [*speeds, f"{many['inter_token_ms']['p50']:.1f} ms", *caching(prefix)]


def costs(lab: Lab, shape: str, codec: str, test: str, added: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        if count := re.fullmatch(r"(\d+) LoRAs?", added):
            paths = [loras.write(Path(folder, f"lora{i}"), shape) for i in range(int(count[1]))]
            added = " ".join(f"--skill {path}" for path in paths)
        [plain], [changed] = (bench(lab, shape, codec, options) for options in (test, f"{test} {added}"))
    before, after = plain["tokens_per_second"], changed["tokens_per_second"]
    return [speed(before), speed(after), f"{after / before:.0%}"]


def tuning(lab: Lab, shape: str, device: str, options: str) -> list[str]:
    test = f"--shape {shape} --codec Q4_0 --device {device} -d 128 -b 0 -p 0 --seconds 12 {options}"
    # Stored schedules would change the other tables.
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
        [speeds] = lab.ours("tune", options=test)["shapes"]
    return [speed(speeds[key]) if speeds.get(key) else "" for key in ("before", "start", "after")]
