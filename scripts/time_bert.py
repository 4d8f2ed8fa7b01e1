"""Times the embedding of texts of mixed lengths by a random BERT-base on an NVIDIA GPU, in lowbeam and in transformers.

It needs `torch` and `transformers`. lowbeam's time is that of the whole command, less that of the command on one text.
"""

import argparse
import json
import random
import statistics
import string
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

TEXT_COUNT = 20_000
MIN_WORDS = 5
MAX_WORDS = 400
BATCH_SIZES = (64, 256)
ROUNDS = 3


def write_model(folder: Path, rng: random.Random) -> list[str]:
    """Writes the model in f16, and returns the words of its vocabulary."""
    config = transformers.BertConfig()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    candidates = {"".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(2 * config.vocab_size)}
    words = sorted(candidates)[: config.vocab_size - len(special)]
    vocabulary = {token: number for number, token in enumerate(special + words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    transformers.BertModel(config, add_pooling_layer=False).half().save_pretrained(folder)
    modules = [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(
        json.dumps({"embedding_dimension": config.hidden_size, "pooling_mode": "mean"})
    )
    return words


@torch.inference_mode()
def embed(model: Any, tokenizer: Any, texts: list[str], batch_size: int) -> Any:
    """Pools by the mean. As in sentence-transformers, the texts are sorted so that batches need little padding."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    pooled = []
    for start in range(0, len(texts), batch_size):
        batch = [texts[index] for index in order[start : start + batch_size]]
        inputs = tokenizer(batch, padding=True, return_tensors="np")
        inputs = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
        mask = inputs["attention_mask"][..., None]
        pooled.append((model(**inputs).last_hidden_state * mask).sum(1, dtype=torch.float32) / mask.sum(1))
    return torch.cat(pooled).cpu().numpy()[np.argsort(order)]


def seconds_of(work: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the lowbeam command")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="further options for `lowbeam embed`")
    args = parser.parse_args()
    # cuDNN's attention plans anew for each shape of batch, which would take most of transformers' time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = write_model(folder, rng)
        lengths = [round(MIN_WORDS * (MAX_WORDS / MIN_WORDS) ** rng.random()) for _ in range(TEXT_COUNT)]
        texts = [" ".join(rng.choices(words, k=length)) for length in lengths]
        result = folder / "embeddings.npy"
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.BertModel.from_pretrained(folder, dtype=torch.float16, add_pooling_layer=False).cuda()

        def run_lowbeam(lines: list[str]) -> None:
            command = [args.binary, "embed", name, "--device", "cuda", "-o", str(result), *args.options]
            subprocess.run(command, input="\n".join(lines), text=True, check=True, stdout=subprocess.DEVNULL)

        run_lowbeam(texts)
        found = np.load(result)
        expected = embed(model, tokenizer, texts, BATCH_SIZES[-1])
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        print(f"{TEXT_COUNT} texts of {sum(lengths) + 2 * TEXT_COUNT} tokens; least cosine {cosines.min():.6f}")

        times: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            start_up = seconds_of(run_lowbeam, texts[:1])
            times.setdefault("lowbeam on one text", []).append(start_up)
            times.setdefault("lowbeam", []).append(seconds_of(run_lowbeam, texts) - start_up)
            for size in BATCH_SIZES:
                seconds = seconds_of(embed, model, tokenizer, texts, size)
                times.setdefault(f"transformers, batches of {size}", []).append(seconds)
        for program, samples in times.items():
            print(f"{program}: {statistics.median(samples):.2f} s")


main()
