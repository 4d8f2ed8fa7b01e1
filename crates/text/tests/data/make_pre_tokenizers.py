#!/usr/bin/env python3
"""Writes pre_tokenizers.json: the ids that llama.cpp gives to some texts under each name of a pre-tokenizer.

    ./make_pre_tokenizers.py LLAMA_TOKENIZE

Needs gguf and tokenizers. The vocabulary is trained on the same texts without any splitting, until each is one token,
so that a split in another place gives other ids.
"""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers

import gguf

NAMES = """
    default falcon gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling mpt olmo smollm starcoder
    refact command-r codeshell exaone minerva-7b mellum2 chameleon bloom poro-chat gpt3-finnish viking llama-bpe llama3
    llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano glm4 glm5 dbrx smaug-bpe chatglm-bpe minicpm5 jais-2
    k2-horizon qwen2 deepseek-r1-qwen f2llmv2 stablelm2 megrez kormo domyn-edge hunyuan solar-open grok-2 bailingmoe
    bailingmoe2 llada-moe qwen35 laguna seed-coder ufakzeka exaone-moe tekken pixtral tekken-num3 gpt-4o llama4 kanana2
    talkie minimax-m2 inkling2 youtu flint deepseek-llm deepseek-coder deepseek-v3 hunyuan-dense hy_v4 joyai-llm
    spark2_5 superbpe zonos3
"""
# The texts are in NFC, have no space beyond U+00A0, and change case within a word only in ASCII. Otherwise llama.cpp
# would depart from the models' patterns.
TEXTS = [
    "It's the harbour; we'LL wait. I'M (here)! O'Shea'd getHTTPName a_b `q`$x^2|y~ .so/\n/ 7 12 1234 1234567x½\n"
    "    def f(r):\r\n\r\n\treturn  r*-3.14159 #!\n\n\n       z   9 IMGIMGABZ <sentinel:12>?\n \n ",
    "café Ünï привет, 港の灯りabcテスト。“好”！…한국어 ㄅㄆ किताब। می\u200cرود ٣٤٥ 😸→€5\u00a0x y  ",
    "j           j  5   5    5",
    "'sk",
]
# llama.cpp takes these two patterns as the models have them, but reads \p{Lu} and \p{Ll} as any letter. So they get the
# texts with ASCII in lower case.
BLIND_TO_CASE = ["youtu", "flint"]
# No merge makes this token, so only a pre-tokenizer that ignores merges gives it.
WHOLE_WORD = "Ġharbour"


def train() -> tuple[list[str], list[str]]:
    """Returns the tokens, of which the first is BOS, and the merges."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=10_000, special_tokens=["<s>"], initial_alphabet=list(string.ascii_lowercase), show_progress=False
    )
    # The pairs come first, so that there is a merge across every place where a text could be split.
    pairs = [text[start : start + 2] for text in TEXTS for start in range(len(text) - 1)]
    tokenizer.train_from_iterator(pairs * 2 + TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    assert WHOLE_WORD not in model["vocab"]
    return [*model["vocab"], WHOLE_WORD], [" ".join(pair) for pair in model["merges"]]


def write_vocabulary(path: Path, name: str, tokens: list[str], merges: list[str]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def tokenize(program: str, vocabulary: Path, text: str) -> list[int]:
    command = [program, "--model", str(vocabulary), "--stdin", "--ids", "--no-escape"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def main() -> None:
    tokens, merges = train()
    names_by_ids: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = Path(folder, "vocabulary.gguf")
        for name in NAMES.split():
            write_vocabulary(vocabulary, name, tokens, merges)
            texts = [text.encode().lower().decode() for text in TEXTS] if name in BLIND_TO_CASE else TEXTS
            ids = [tokenize(sys.argv[1], vocabulary, text) for text in texts]
            names_by_ids.setdefault(json.dumps(ids), []).append(name)
    cases = [{"names": names, "ids": json.loads(ids)} for ids, names in names_by_ids.items()]
    record = {"texts": TEXTS, "blind_to_case": BLIND_TO_CASE, "tokens": tokens, "merges": merges, "cases": cases}
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name("pre_tokenizers.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
