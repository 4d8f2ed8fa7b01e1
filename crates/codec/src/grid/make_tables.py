#!/usr/bin/env python3
"""Write tables.rs, the grids of GGUF's IQ types, from the values that the `gguf` package decodes them to.

Needs the packages `gguf` and `numpy`, and `rustfmt`.
"""

import subprocess
from pathlib import Path

import numpy as np

from gguf import quants

NAMES = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
HEADER = """\
//! The grids of GGUF's IQ types, in the form of [`Grid::entries`](super::Grid::entries). They are part of the format.
//! `make_tables.py` writes this file.
"""


def entries(name: str) -> list[int]:
    """Each weight of an entry becomes its rank among the grid's distinct values."""
    quant = getattr(quants, name)
    quant.init_grid()
    values = quant.grid.reshape(quant.grid_shape)
    ranks = np.searchsorted(np.unique(values), values)
    field_bits = 16 // values.shape[1]
    return [sum(int(rank) << (field_bits * field) for field, rank in enumerate(entry)) for entry in ranks]


def table(name: str) -> str:
    words = [f"0x{entry:04x}" for entry in entries(name)]
    return f"\npub(super) static {name}: [u16; {len(words)}] = [{', '.join(words)}];\n"


if __name__ == "__main__":
    path = Path(__file__).with_name("tables.rs")
    path.write_text(HEADER + "".join(map(table, NAMES)))
    subprocess.run(["rustfmt", path], check=True)
