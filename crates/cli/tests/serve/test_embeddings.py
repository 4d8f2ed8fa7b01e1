"""Embeddings and reranking, with the official clients, and `lowbeam embed`."""

import json

import numpy as np
import ollama
import openai
import pytest
from harness import CHAT, FIXTURES, HELLO, Server, lowbeam

ENCODERS = FIXTURES.parent / "encoders"
EMBEDDINGS = "/v1/embeddings"
BERT, DENSE, RERANKER = (
    json.loads((ENCODERS / name / "expected.json").read_text(encoding="utf-8"))
    for name in ["bert", "bert_dense", "bert_reranker"]
)
# The last text is too long.
TEXTS = BERT["texts"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.fixture(scope="module")
def several():
    models = [ENCODERS / "bert", ENCODERS / "bert_dense", ENCODERS / "bert_reranker", FIXTURES / "qwen3"]
    with Server(*models) as server:
        yield server


def embed(server, texts, **options):
    # The shared client validates strictly, and the client's own schema then refuses base64.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    return [item.embedding for item in client.embeddings.create(model="bert", input=texts, **options).data]


def test_floats_and_base64(several):
    # The client asks for base64 unless it is told otherwise.
    assert_close(embed(several, TEXTS[:-1]), BERT["embeddings"][:-1])
    assert_close(embed(several, TEXTS[0], encoding_format="float"), BERT["embeddings"][:1])
    assert_close(embed(several, BERT["query"], extra_body={"prompt_name": "query"}), [BERT["query_embedding"]])
    start = np.array(BERT["embeddings"][0][:8])
    assert_close(embed(several, TEXTS[0], dimensions=8), [start / np.linalg.norm(start)])
    assert several.json(EMBEDDINGS, {"model": "bert", "input": TEXTS[0]})["usage"]["prompt_tokens"] == 7


def test_token_ids_are_openais(several):
    # These are what tiktoken's cl100k_base makes of the first text.
    ids = [791, 52650, 374, 3389, 13]
    assert_close(embed(several, ids), BERT["embeddings"][:1])
    assert_close(embed(several, [ids, ids]), BERT["embeddings"][:1] * 2)
    with pytest.raises(openai.BadRequestError, match="no token of OpenAI's cl100k_base"):
        embed(several, [[200_000]])


def test_a_long_text_is_refused_unless_it_may_be_cut(several):
    with pytest.raises(openai.BadRequestError, match="text 7 has .* at most 160") as caught:
        embed(several, TEXTS)
    assert caught.value.code == "context_length_exceeded"
    assert_close(embed(several, TEXTS, extra_body={"truncate": True}), BERT["embeddings"])


@pytest.mark.parametrize("body", [{}, {"input": []}, {"input": [{}]}, {"input": "a", "dimensions": 33}])
def test_bad_requests(several, body):
    assert several.json(EMBEDDINGS, {"model": "bert"} | body, 400)["error"]["message"]


def test_ollamas_routes(several):
    client = ollama.Client(several.url)
    expected = np.array(DENSE["embeddings"])
    assert_close(client.embed("bert_dense", TEXTS).embeddings, expected / np.linalg.norm(expected, axis=1)[:, None])
    assert_close(client.embeddings("bert_dense", TEXTS[0]).embedding, expected[0])
    assert client.embed("bert_dense").embeddings == []
    with pytest.raises(ollama.ResponseError, match="at most 160"):
        client.embed("bert_dense", TEXTS, truncate=False)
    shown = client.show("bert_dense")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 20)


def test_reranking(several):
    body = {"model": "bert_reranker", "query": RERANKER["query"], "documents": [*TEXTS[:-1], {"text": TEXTS[-1]}]}
    assert several.json("/v1/rerank", body, 400)["error"]["code"] == "context_length_exceeded"
    ranking = np.argsort(RERANKER["scores"])[::-1]
    results = several.json("/v2/rerank", body)["results"]
    assert_close([result["relevance_score"] for result in results], np.array(RERANKER["scores"])[ranking])
    (best,) = several.json("/v1/rerank", body | {"truncation": True, "top_n": 1, "return_documents": True})["results"]
    assert (best["index"], best["document"]) == (ranking[0], {"text": TEXTS[ranking[0]]})


def test_a_model_is_not_loaded_for_what_it_cannot_do(several):
    assert "cannot embed" in several.json(EMBEDDINGS, {"model": "qwen3", "input": "a"}, 400)["error"]["message"]
    assert "cannot generate" in several.json("/api/chat", {"model": "bert", "messages": HELLO}, 400)["error"]
    listed = {model["id"]: model for model in several.json("/v1/models")["data"]}
    assert [listed[name]["task"] for name in ["bert", "bert_reranker", "qwen3"]] == ["embed", "rerank", "generate"]
    assert listed["qwen3"]["status"]["value"] == "unloaded"


def test_a_single_model():
    with Server(ENCODERS / "bert.gguf") as server:
        assert_close(embed(server, TEXTS[:-1]), BERT["embeddings"][:-1])
        assert server.json("/api/show", {"model": "any"})["capabilities"] == ["embedding"]
        assert server.json(CHAT, {"messages": HELLO}, 400)["error"]["code"] == "model_not_supported"


def test_the_command(tmp_path):
    texts = tmp_path / "texts.jsonl"
    texts.write_text("\ufeff" + "".join(json.dumps({"body": text}) + "\r\n\r\n" for text in TEXTS), encoding="utf-8")
    command = ["embed", ENCODERS / "bert", texts, "--field", "body"]
    output = tmp_path / "out.npy"
    assert f"line 15 of {texts} has" in lowbeam(*command, "-o", output).stderr
    assert not output.exists()
    assert "1 of 8 texts were cut" in lowbeam(*command, "--truncate", "-o", output).stderr
    assert_close(np.load(output), BERT["embeddings"])
    assert "overwrite" in lowbeam(*command, "-o", texts).stderr

    texts.write_text(f"\n{TEXTS[0]}\n", encoding="utf-8")
    for options, line in [([], 2), (["--whole"], None)]:
        record = json.loads(lowbeam("embed", ENCODERS / "bert", texts, *options).stdout)
        assert (record["file"], record.get("line")) == (str(texts), line)
        assert_close(record["embedding"], BERT["embeddings"][0])
    assert "cannot embed" in lowbeam("embed", FIXTURES / "qwen3", texts).stderr
    assert "cannot generate" in lowbeam("run", ENCODERS / "bert", "Hello").stderr
    assert "CMF cannot hold" in lowbeam("convert", ENCODERS / "qwen3_embedding", "-o", tmp_path / "out.cmf").stderr
