"""A tiny model that reasons and calls one tool, until a tool's result brings it the secret. Then it answers.

Each token of the script follows from the one before. One head of attention looks for the secret anywhere in the prompt.
"""

import json
import shutil
import struct
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/hf/qwen3"
SECRET = "Sleet-7"
REASONING = "I will look it up."
ANSWER = "The forecast has been read."

WIDTH, HEAD, VOCABULARY = 128, 32, 416
END, NEWLINE = 2, 201
# The dimensions that no token of the script has: one that all tokens share, and one for whether the secret was found.
SHARED, FOUND = WIDTH - 1, WIDTH - 2
CONFIG = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "tie_word_embeddings": False,
    # So large that a head's last dimension does not turn with the position.
    "rope_theta": 1e12,
}


def write(folder: Path, tool: str, arguments: Mapping[str, str]) -> Path:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    thought = [REASONING + "\n", "</think>", "\n\n"]
    call = ["<tool_call>", f"\n<function={tool}>\n{parameters}</function>\n", "</tool_call>"]
    added = [*thought, *call, ANSWER, SECRET, "<think>", "<tool_response>", "</tool_response>"]
    ids = {text: 384 + at for at, text in enumerate(added)}

    folder.mkdir(parents=True)
    shutil.copy(FIXTURE / "tokenizer_config.json", folder)
    shutil.copy(Path(__file__).with_name("template.jinja"), folder / "chat_template.jinja")
    (folder / "config.json").write_text(json.dumps(json.loads((FIXTURE / "config.json").read_bytes()) | CONFIG))
    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_bytes())
    tokenizer["added_tokens"] += [{"id": token, "content": text, "special": False} for text, token in ids.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    # Each link is a token, the next one, and the logit of that.
    links = [(a, b, 40) for a, b in pairwise([NEWLINE, *(ids[text] for text in thought + call), END])]
    links += [(ids["\n\n"], ids[ANSWER], 30), (ids[ANSWER], END, 60)]
    _save(folder / "model.safetensors", _tensors(links, ids[SECRET], ids[ANSWER]))
    return folder


def _tensors(links: list[tuple[int, int, int]], secret: int, answer: int) -> dict[str, NDArray[np.float32]]:
    def zeros(*shape: int) -> NDArray[np.float32]:
        return np.zeros(shape, np.float32)

    dimensions = {token: 1 + at for at, token in enumerate({a: None for a, _, _ in links} | {secret: None})}
    embedding, head = zeros(VOCABULARY, WIDTH), zeros(VOCABULARY, WIDTH)
    for token in range(VOCABULARY):
        embedding[token, [dimensions.get(token, 0), SHARED]] = 1
    for token, following, logit in links:
        head[following, dimensions[token]] = logit
    head[END, 0] = 40
    # Enough to tip the answer over the call, and too little to break in anywhere else.
    head[answer, FOUND] = 20

    query, key, value, output = zeros(HEAD, WIDTH), zeros(HEAD, WIDTH), zeros(HEAD, WIDTH), zeros(WIDTH, HEAD)
    query[-1, SHARED] = key[-1, dimensions[secret]] = value[0, dimensions[secret]] = output[FOUND, 0] = 1
    # With these weights, a norm leaves a vector of two ones as it is.
    norm = zeros(WIDTH) + (2 / WIDTH) ** 0.5
    layer = {
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": output,
        "self_attn.q_norm": zeros(HEAD) + 2,
        "self_attn.k_norm": zeros(HEAD) + 2,
        "mlp.gate_proj": zeros(32, WIDTH),
        "mlp.up_proj": zeros(32, WIDTH),
        "mlp.down_proj": zeros(WIDTH, 32),
    }
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": norm}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _save(path: Path, tensors: Mapping[str, NDArray[np.float32]]) -> None:
    header, data = {}, b""
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.astype("<f4").tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
