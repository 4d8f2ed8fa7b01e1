#!/usr/bin/env python3
"""Write the `gguf` package's decoding of random payloads, for gguf.rs.

Each file in vectors/ holds a payload of 512 weights and then their values as little-endian f32. Q1_0, Q2_0 and F8_E4M3
need the package from llama.cpp's own `gguf-py` folder. It lacks PrismML's two types, so for those the same codes are
put into the blocks of Q2_0 and TQ1_0, whose fields they share.
"""

from pathlib import Path

import numpy as np

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

NAMES = """
    F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S Q1_0 Q2_0 NVFP4 F8_E4M3
"""
WEIGHTS = 512


def decode(blocks: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = dequantize(np.ascontiguousarray(blocks).ravel(), kind).astype("<f4")
    assert np.isfinite(values).mean() > 0.8, f"{kind.name}: too few finite values"
    return values


def random_blocks(seed: int, weights: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (WEIGHTS // weights, size), np.uint8)


def vector(kind: GGMLQuantizationType) -> bytes:
    blocks = random_blocks(int(kind), *GGML_QUANT_SIZES[kind])
    if kind.name == "MXFP4":
        blocks[:4, 0] = [0, 1, 2, 255]  # These are the ends of the exponent's range.
    if kind.name in ("IQ1_S", "Q1_0"):
        blocks[:, 1] &= 0xBF  # The scales are made finite.
    if kind.name == "NVFP4":
        blocks[0, :4] = [0, 1, 0x7E, 0x7F]
    if kind.name == "F8_E4M3":
        blocks[:256, 0] = np.arange(256)
        blocks[blocks & 0x7F == 0x7F] = 0  # lowbeam refuses NaN.
    return blocks.tobytes() + decode(blocks, kind).tobytes()


def pq2_0_vector() -> bytes:
    """A block is two of Q2_0's with one scale."""
    blocks = random_blocks(142, 128, 34)
    scale, first_half, second_half = np.hsplit(blocks, [2, 18])
    values = decode(np.hstack([scale, first_half, scale, second_half]), GGMLQuantizationType.Q2_0)
    return blocks.tobytes() + values.tobytes()


def ptq1_0_vector() -> bytes:
    """A block has runs of 16, 8 and 2 bytes where TQ1_0 has 32, 16 and 4, so each run is doubled."""
    blocks = random_blocks(143, 128, 28)
    *runs, scale = np.hsplit(blocks, [16, 24, 26])
    doubled = [run.repeat(2, axis=1) for run in runs]
    values = decode(np.hstack([*doubled, scale]), GGMLQuantizationType.TQ1_0)[::2]
    return blocks.tobytes() + values.tobytes()


if __name__ == "__main__":
    folder = Path(__file__).parent / "vectors"
    folder.mkdir(exist_ok=True)
    for name in NAMES.split():
        (folder / f"{name}.bin").write_bytes(vector(GGMLQuantizationType[name]))
    (folder / "PQ2_0.bin").write_bytes(pq2_0_vector())
    (folder / "PTQ1_0.bin").write_bytes(ptq1_0_vector())
