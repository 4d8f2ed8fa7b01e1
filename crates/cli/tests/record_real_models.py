#!/usr/bin/env python3
"""Record transformers' tokens and greedy continuations for two real models, as real_models.json beside this file.

Needs torch and transformers, and downloads the models from the Hugging Face hub.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

NEW_TOKENS = 24
TEXTS = [
    "The lighthouse keeper climbed the stairs, and",
    "def area(radius):\n    # Café 歪😸, 12345.678\n\treturn",
]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def continuation(model: Any, ids: list[int]) -> dict[str, Any]:
    """Greedy tokens, with no penalty and no stop, and the lead of each over the next best."""
    greedy: list[int] = []
    margins: list[float] = []
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            best = model(torch.tensor([ids + greedy])).logits[0, -1].topk(2)
        greedy.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
    return {"input_ids": ids, "greedy_ids": greedy, "greedy_margin": margins}


def record(name: str) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = [{"raw": text, **continuation(model, tokenizer(text)["input_ids"])} for text in TEXTS]
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=True)["input_ids"]
        cases.append({"messages": QUESTION, **continuation(model, ids)})
    for case in cases:
        greedy = case["greedy_ids"]
        end = greedy.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in greedy else len(greedy)
        case["answer"] = tokenizer.decode(greedy[:end], clean_up_tokenization_spaces=False)
    return cases


def main() -> None:
    entries = [f'"written_by": "transformers {transformers.__version__}, float32"']
    for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]:
        cases = ",\n".join(json.dumps(case, ensure_ascii=False) for case in record(name))
        entries.append(f'"{name}": [\n{cases}\n]')
    text = "{\n" + ",\n".join(entries) + "\n}\n"
    Path(__file__).with_name("real_models.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
