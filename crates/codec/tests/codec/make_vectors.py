#!/usr/bin/env python3
"""Write the `gguf` package's decoding of random payloads, for gguf.rs.

Each file in vectors/ holds a payload of 512 weights and then their values as little-endian f32.
"""

from pathlib import Path

import numpy as np

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

NAMES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4"
WEIGHTS = 512


def vector(kind: GGMLQuantizationType) -> bytes:
    rng = np.random.default_rng(int(kind))
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (WEIGHTS // weights, size), np.uint8)
    if kind == GGMLQuantizationType.MXFP4:
        blocks[:4, 0] = [0, 1, 2, 255]  # the ends of the exponent's range
    with np.errstate(all="ignore"):
        values = dequantize(blocks.ravel(), kind).astype("<f4")
    assert np.isfinite(values).mean() > 0.8, f"{kind.name}: too few finite values"
    return blocks.tobytes() + values.tobytes()


if __name__ == "__main__":
    folder = Path(__file__).parent / "vectors"
    folder.mkdir(exist_ok=True)
    for name in NAMES.split():
        (folder / f"{name}.bin").write_bytes(vector(GGMLQuantizationType[name]))
