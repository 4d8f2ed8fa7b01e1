"""Embeddings and reranking give numpy arrays with the results of sentence-transformers."""

import json

import numpy as np
import pytest
from conftest import FIXTURES

import lowbeam


def load(name):
    folder = FIXTURES / "encoders" / name
    return lowbeam.Model(folder, device="reference"), json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def test_embed():
    model, record = load("bert")
    assert (model.task, model.dimensions) == ("embed", 32)
    vectors = model.embed(iter(record["texts"]), truncate=True)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, record["embeddings"], atol=2e-5)
    np.testing.assert_allclose(model.embed(record["query"], prompt_name="query"), record["query_embedding"], atol=2e-5)
    assert model.embed([], dimensions=8).shape == (0, 8)
    with pytest.raises(lowbeam.ContextExceededError):
        model.embed(record["texts"])
    with pytest.raises(lowbeam.ModelError, match="cannot generate"):
        model.chat("Hello")


def test_rerank():
    model, record = load("xlm_roberta_reranker")
    scores = model.rerank(record["query"], record["texts"], truncate=True)
    np.testing.assert_allclose(scores, record["scores"], atol=2e-5)
    with pytest.raises(lowbeam.InvalidInputError, match="a list"):
        model.rerank("When?", "One document")
