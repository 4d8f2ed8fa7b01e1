#!/usr/bin/env python3
"""Writes tiktoken.json: a small vocabulary, and the ids that tiktoken gives to some texts with Qwen4's pattern.

Needs tiktoken.
"""

import base64
import json
import random
from pathlib import Path

import tiktoken

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEXTS = [
    "It's the harbour; we'LL wait there, and then the other ferries'll berth.",
    "    def f(r):\r\n\r\n\treturn  r*-3.14159 #!\n\n\n       z   9\n \n ",
    "café привет, 港の灯り。किताब किताबें 😸→€5",
    "aaaaaaa ababab banana bandana",
    "<|im_start|>the<think>other</think><|im_end|>",
]


def main() -> None:
    # Ranks in a random order make the result depend on the order of merges, and leave some tokens out of their reach.
    rng = random.Random(1)
    data = "".join(TEXTS[:-1]).encode()
    pieces = sorted({data[start : start + size] for size in (2, 3, 4) for start in range(len(data) - size)})
    tokens = [bytes([byte]) for byte in range(256)] + rng.sample(pieces, 250) + [b" harbour"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    added = {text: len(tokens) + 2 + index for index, text in enumerate(ADDED)}
    encoding = tiktoken.Encoding("test", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
    record = {
        "file": "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()),
        "added_tokens_decoder": {id: {"content": text, "special": "|" in text} for text, id in added.items()},
        "cases": [[text, encoding.encode(text, allowed_special="all")] for text in TEXTS],
    }
    Path(__file__).with_name("tiktoken.json").write_text(json.dumps(record, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
