"""The fixture model that the package's tests share, with what transformers recorded of it."""

import json
from pathlib import Path

import pytest

import lowbeam

FIXTURES = Path(__file__).parents[4] / "tests/fixtures"
LLAMA = FIXTURES / "hf/llama"
RECORD = json.loads((LLAMA / "expected.json").read_text(encoding="utf-8"))
# An answer that takes minutes, if nothing stops it.
ENDLESS = {"max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture(scope="session")
def model():
    return lowbeam.Model(LLAMA, device="reference")


@pytest.fixture
def narrow():
    """One answer at a time and no queue, so that another starts only if the last has stopped."""
    with pytest.warns(lowbeam.LoadWarning, match="trained for"):
        return lowbeam.Model(LLAMA, device="cpu", threads=1, sequences=1, queue=0, context=250_000, draft="off")
