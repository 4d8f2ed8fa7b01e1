#!/usr/bin/env python3
"""Score the sample text of cli/measure.rs with transformers, by llama-perplexity's rules, into eval.json."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

HERE = Path(__file__).parent
FIXTURES = HERE / "../../../tests/fixtures/hf"
TEXT = "\n".join(f"The ferry {i} leaves at {i * 7 % 24}:{i * 13 % 60}. <|im_end|>" for i in range(45))


def predictions(family: str, bos: bool) -> tuple[Any, Any]:
    """The log-probabilities at positions 256 to 510 of each window, and the tokens that follow them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "llama", split_special_tokens=True)
    ids = [tokenizer.bos_token_id] * bos + tokenizer(TEXT, add_special_tokens=False)["input_ids"]
    windows = torch.tensor(ids[: len(ids) // 512 * 512]).view(-1, 512)
    if bos:
        windows[:, 0] = tokenizer.bos_token_id
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / family, dtype=torch.float32)
    with torch.no_grad():
        return model(windows).logits[:, 256:511].double().log_softmax(-1), windows[:, 257:]


def perplexity(log_p: Any, following: Any) -> float:
    return float((-log_p.gather(-1, following[..., None]).mean()).exp())


def main() -> None:
    log_q, following = predictions("llama", bos=False)
    log_p, _ = predictions("qwen2", bos=False)
    results = {
        "llama against qwen2": {
            "perplexity": perplexity(log_q, following),
            "against_perplexity": perplexity(log_p, following),
            "kl": float((log_p.exp() * (log_p - log_q)).sum(-1).mean()),
            "top1_agreement": float((log_p.argmax(-1) == log_q.argmax(-1)).double().mean()),
            "tokens": following.numel(),
        },
        "llama with BOS": {"perplexity": perplexity(*predictions("llama", bos=True))},
    }
    (HERE / "eval.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
