#!/usr/bin/env python3
"""Writes cases.json: small tokenizers trained on the text below, and what sentencepiece and transformers make of them.

Needs transformers 5 and sentencepiece.
"""

import io
import json
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, processors
from tokenizers import pre_tokenizers as pre

Json = dict[str, Any]

CORPUS = [
    "The ferry leaves the harbour at 12:45, and it's never late. We'll wait; they've gone. I'M HERE!",
    "    def area(r):\n\n        return 3.14159 * r ** 2  # 2024/10/31\r\n\r\n",
    "café naïve Zürich 港の灯り 歪 किताब getHarbourName HTTPServer /usr/bin/\n?\n",
] * 4
TEXTS = [
    *CORPUS[:3],
    *["", " ", "  the  ", "\n", "the\n\n12345 ½  7", "歪😸é", "cafe\u0301 ﬁ", "aaaa      \t\n \n x", "\0\x85\xa0"],
    *["<s>the ferry</s> the", "the<|im_start|>the <think> the</think>\n<|im_end|>", "a <|eat|>  b<|im_"],
]
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "\n\n"]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
LEAD, TAIL = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": CONTRACTIONS + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL,
    "qwen2": CONTRACTIONS + LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL,
    "qwen35": CONTRACTIONS + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + TAIL,
    "tekken": f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + TAIL,
}


def load(file: Json, config: Json) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(file))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        return transformers.AutoTokenizer.from_pretrained(folder)


def case(name: str, tokenizer: Any, gguf: bool = False, **settings: Any) -> Json:
    """The model is left out of the file, since the cases of one kind share it."""
    file = json.loads(tokenizer.to_str())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **settings}
    oracle = load(file, config)
    raw = [oracle(text).input_ids for text in TEXTS]
    plain = [oracle(text, add_special_tokens=False, split_special_tokens=True).input_ids for text in TEXTS]
    decoded = [oracle.decode(ids, skip_special_tokens=True) for ids in raw]
    file["model"] |= {"vocab": None, "merges": None}
    return {"name": name, "gguf": gguf, "file": file, "config": config, "raw": raw, "plain": plain, "decoded": decoded}


def with_bos(tokenizer: Any) -> None:
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )


def byte_level() -> Json:
    # Trained without splitting, so that merges cross the boundaries at which pre-tokenizers differ.
    base = tokenizers.Tokenizer(tokenizers.models.BPE())
    base.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=440, initial_alphabet=pre.ByteLevel.alphabet(), max_token_length=5, show_progress=False
    )
    base.train_from_iterator(CORPUS + ["12345", "\n\n", "कि", "tH", "/\n/"] * 40, trainer)
    file = json.loads(base.to_str())
    file["model"]["vocab"]["Ġharbour"] = len(file["model"]["vocab"])  # No merge makes it.
    cases = []
    for name in ["gpt-2", "smollm", *PATTERNS, "odd"]:
        file["model"]["ignore_merges"] = name in ("llama-bpe", "tekken")
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
        tokenizer.add_special_tokens(CONTROLS)
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.decoder = decoders.ByteLevel()
        steps: list[Any] = [pre.Digits(individual_digits=True)] if name == "smollm" else []
        if name in PATTERNS:
            steps = [pre.Split(tokenizers.Regex(PATTERNS[name]), "isolated")]
        if name.startswith("qwen"):
            tokenizer.normalizer = normalizers.NFC()
        if file["model"]["ignore_merges"]:
            with_bos(tokenizer)
        if name == "odd":
            tokenizer.normalizer = normalizers.NFKC()
            steps = [pre.Digits(), pre.Split("\n", "merged_with_previous"), pre.Split("a", "merged_with_next")]
            steps.append(pre.Split("\t", "removed"))
            added = tokenizers.AddedToken
            tokenizer.add_special_tokens([added("<|eat|>", lstrip=True, rstrip=True)])
            tokenizer.add_tokens([added("late", single_word=True), added("bour", single_word=True)])
        last = pre.ByteLevel(add_prefix_space=name == "odd", use_regex=name not in PATTERNS)
        tokenizer.pre_tokenizer = pre.Sequence([*steps, last])
        cases.append(case(name, tokenizer, gguf=name != "odd"))
    return {"vocab": file["model"]["vocab"], "merges": file["model"]["merges"], "cases": cases}


def train_pieces(prefix: bool) -> Any:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        user_defined_symbols=[] if prefix else USER_DEFINED,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def pieces_as_gguf(prefix: bool) -> Json:
    model = train_pieces(prefix)
    ids = range(model.vocab_size())
    tokens = [model.id_to_piece(i) for i in ids]
    added = [] if prefix else USER_DEFINED
    kinds = {2: model.is_unknown, 3: model.is_control, 4: lambda i: tokens[i] in added, 6: model.is_byte}
    return {
        "prefix": prefix,
        "tokens": tokens,
        "scores": [model.get_score(i) for i in ids],
        "types": [next((kind for kind, test in kinds.items() if test(i)), 1) for i in ids],
        "plain": [model.encode(text) for text in TEXTS],
    }


def pieces_as_json() -> Json:
    model = train_pieces(prefix=True)
    vocab = {model.id_to_piece(i): i for i in range(model.vocab_size())}
    merges = [(t[:i], t[i:]) for t in vocab for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab]
    llama = {"tokenizer_class": "LlamaTokenizer"}
    settings: dict[str, Json] = {
        "prepend": {},
        "llama-legacy": llama | {"legacy": True},
        "llama": llama | {"legacy": False},
        "llama-bare": llama | {"add_prefix_space": False},
        "first": {},
        "split": {},
        "gemma": {},
        "unknown": {},
    }
    cases = []
    for name, config in settings.items():
        bpe = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=name != "unknown")
        tokenizer = tokenizers.Tokenizer(bpe)
        tokenizer.add_special_tokens(["<unk>", *CONTROLS])
        with_bos(tokenizer)
        undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        if name in ("first", "split"):
            tokenizer.pre_tokenizer = pre.Metaspace("▁", "first" if name == "first" else "always", name == "split")
        elif name == "gemma":
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
            undo.pop()
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence(undo)
        cases.append(case(name, tokenizer, **config))
    return {"vocab": vocab, "merges": merges, "cases": cases}


VALUE = {"b": [1, 2.0, 1e-7, 1e16, -0.5, None, True], "a": {}, "s": "é'😸<\n\x7f\u200b\\", "q": ['"', "'\"", []]}
MESSAGES = [
    {"role": "system", "content": " Be brief.\x1c\n"},
    {"role": "user", "content": "<tool_response>a, b, c [x]"},
    {"role": "assistant", "content": "<think>\nwhy\n</think>\n\nthe ferry", "tool_calls": None, "reasoning": "r"},
    {"role": "user", "content": "é\ufdd0<"},
]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<é>", "parameters": {"z": 1, "a": 2}}}]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}",
    "  {% if add_generation_prompt %}\r\n  a\r\n\t{% endif %}\r\n {# note #}\n b {%+ if true +%}\n{% endif %}\n\n",
    "{% for m in messages[::-1] %}{{ m.content.startswith('<tool_response>') }}{{ loop.index0 }}{% endfor %}",
    "{% set c = messages[2].content %}{% if '</think>' in c %}{{ c.split('</think>')[-1].lstrip('\\n') }}{% endif %}",
    "{% set c = messages[1].content %}{{ c[:15] == '<tool_response>' }} {{ c | length }} {{ c.find('[') }}",
    "{% set c = messages[1].content %}{{ c.rsplit(', ', 1) }}{{ c.split(',', maxsplit=1) }}{{ c.split() }}",
    "{% set c = messages[1].content %}{{ c.removeprefix('<tool_response>').removesuffix('[x]') | replace(',', 1) }}",
    "{{ messages[1].content.replace('<tool_', '', 1) }}{{ 'ab'.replace('', '-') }}{{ '{}:{:>3}'.format(1, 'a') }}",
    "{% set n = namespace(i=0, all=[]) %}{% for m in messages %}{% set n.i = n.i + 1 -%}\n"
    "{% set n.all = n.all + [m.role] %}{% endfor %}{% set a, b = n.i, (1,) %}{{ a }}{{ b }}{{ n.all }}",
    "{{ tools | tojson }}{{ value | tojson }}{{ 'a' | tojson }}{{ {1: 2} | tojson }}",
    "{{ value | tojson(indent=2) }}{{ value | tojson(indent=0) }}{{ tools | tojson(indent='\t', sort_keys=true) }}",
    "{{ value | tojson(ensure_ascii=true, separators=(',', ':')) }}{{ value.s | tojson(true) }}",
    "{{ value }} {{ value.b | string }} {{ none }} {{ true }} {{ 1 / 2 }} {{ 7 // 2 }} {{ nothing }} {{ 'x' ~ none }}",
    "{{ none is iterable }}{{ 'a' is iterable }}{{ 'a' is sequence }}{{ value is sequence }}{{ nothing | length }}",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ loop.previtem.role }}"
    "{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "{%- generation -%} a {% endgeneration %}\n{{ '{% generation %}' }}{% set x | upper %}b{% endset %}{{ x }}",
    "{{ messages[2] }}{{ documents is none }}{{ eos_token }}{{ unk_token is defined }}{{ strftime_now('%%') }}",
    "{% macro f(x, y=2) %}{{ x * y }}{% endmacro %}{% for k, v in value | dictsort %}{{ f(k) }}{% endfor %}"
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join('+') }}{{ value.get('x', 3) }}",
]


def templates(family: Json) -> Json:
    first = family["cases"][0]
    file = first["file"] | {"model": first["file"]["model"] | {key: family[key] for key in ("vocab", "merges")}}
    oracle = load(file, first["config"])
    cases = []
    for template in TEMPLATES:
        options = {"chat_template": template, "tools": TOOLS, "add_generation_prompt": True, "value": VALUE}
        text = oracle.apply_chat_template(MESSAGES, tokenize=False, **options)
        ids = oracle.apply_chat_template(MESSAGES, return_dict=False, **options)
        cases.append({"template": template, "text": text, "ids": ids})
    return {"messages": MESSAGES, "tools": TOOLS, "value": VALUE, "cases": cases}


def main() -> None:
    family = byte_level()
    parts = {
        "written_by": f"transformers {transformers.__version__}, sentencepiece {sentencepiece.__version__}",
        "texts": TEXTS,
        "byte_level": family,
        "pieces": pieces_as_json(),
        "pieces_gguf": [pieces_as_gguf(prefix) for prefix in (True, False)],
        "templates": templates(family),
    }
    lines = (f'"{key}":{json.dumps(part, ensure_ascii=False, separators=(",", ":"))}' for key, part in parts.items())
    Path(__file__).with_name("cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
