"""Writes random LoRAs of every projection, as PEFT saves them."""

import json
import random
import struct
from pathlib import Path

RANK = 16
# A model's layers, and the widths of its residual, its keys and its feed-forward blocks.
SIZES = {"qwen3-8b": [36, 4096, 1024, 12288], "SmolLM2-360M": [32, 960, 320, 2560]}


def write(folder: Path, model: str) -> Path:
    layers, hidden, keys, wide = SIZES[model]
    shapes = {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    header, end = {}, 0
    for layer in range(layers):
        for name, (rows, columns) in shapes.items():
            for side, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
                start, end = end, end + 2 * shape[0] * shape[1]
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight"
                header[key] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text, count = json.dumps(header).encode(), 10_007
    noise = struct.pack(f"<{count}e", *(random.gauss(0, 0.01) for _ in range(count)))
    folder.mkdir(parents=True, exist_ok=True)
    weights = (noise * (end // len(noise) + 1))[:end]
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + weights)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder
