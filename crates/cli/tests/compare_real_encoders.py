"""Compare `lowbeam serve` with sentence-transformers on real models, and run a retrieval with LangChain.

Usage: compare_real_encoders.py BINARY. Needs sentence-transformers and langchain-openai, and downloads 800 MB.
"""

import json
import subprocess
import sys
import urllib.request

import numpy as np
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When does the boat arrive?"
TEXTS = [
    "The ferry comes in at six in the evening.",
    "Crème brûlée, Ångström, naïve cafe\u0301, İstanbul, straße, ΟΔΟΣ, Việt Nam",
    "港口的灯在六点亮起。フェリーは遅れています。ｆｕｌｌ ①②③ ﬁ 배가 늦었어요",
    "🚢🌊 family 👨\u200d👩\u200d👧 flag 🇳🇴 ❤️ ™ ½",
    "Паром опаздывает. العبّارة متأخرة. नौका देर से है। เรือมาช้า",
    "  tabs\tand\r\nbreaks\u00a0\u200b\x07 $5+x_y^2 <a href='x'>it's</a> — “quoted” … ",
    "x" * 150,
    "",
    "The harbour keeper lights the lamp when the ferry is late, and 12 boats come home. " * 60,
]


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    return json.load(urllib.request.urlopen(request))


def compare(url):
    for name in EMBEDDERS:
        expected = SentenceTransformer(name).encode(TEXTS)
        reply = post(f"{url}/v1/embeddings", {"model": name, "input": TEXTS, "truncate": True})
        found = np.array([item["embedding"] for item in reply["data"]])
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{name}: least cosine {cosines.min():.8f}, greatest difference {abs(found - expected).max():.1e}")
        assert cosines.min() > 0.9999, cosines

    expected = CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS])
    results = post(f"{url}/v2/rerank", {"model": RERANKER, "query": QUERY, "documents": TEXTS})["results"]
    error = max(abs(result["relevance_score"] - expected[result["index"]]) for result in results)
    print(f"{RERANKER}: greatest difference {error:.1e}")
    assert error < 1e-2

    embeddings = OpenAIEmbeddings(model=EMBEDDERS[0], base_url=f"{url}/v1", api_key="unused")
    (best,) = InMemoryVectorStore.from_texts(TEXTS[:4], embeddings).similarity_search(QUERY, k=1)
    print(f"LangChain retrieves: {best.page_content}")
    assert best.page_content == TEXTS[0]


if __name__ == "__main__":
    command = [sys.argv[1], "serve", *EMBEDDERS, RERANKER, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            compare(next(line.split()[-1] for line in server.stderr if "listening on" in line))
        finally:
            server.kill()
