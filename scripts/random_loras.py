#!/usr/bin/env python3
"""Write random LoRAs of every projection of the qwen3-8b shape, as PEFT saves them, for `lowbeam bench --skill`."""

import argparse
import json
import random
import struct
from pathlib import Path

LAYERS, HIDDEN, KEYS, WIDE = 36, 4096, 1024, 12288
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDE, HIDDEN),
    "mlp.up_proj": (WIDE, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDE),
}


def write(folder: Path, rank: int) -> None:
    header, end = {}, 0
    for layer in range(LAYERS):
        for name, (rows, columns) in PROJECTIONS.items():
            for side, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                start, end = end, end + 2 * shape[0] * shape[1]
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight"
                header[key] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text, count = json.dumps(header).encode(), 10_007
    noise = struct.pack(f"<{count}e", *(random.gauss(0, 0.01) for _ in range(count)))
    folder.mkdir(parents=True, exist_ok=True)
    weights = (noise * (end // len(noise) + 1))[:end]
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + weights)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="one for each LoRA")
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    for folder in args.folders:
        write(folder, args.rank)


if __name__ == "__main__":
    main()
