"""A tiny model that follows a script: its layers add nothing, so each token depends only on the one before.

It reasons, and then answers. A logit bias turns it to a tool call instead, or to a token whose embedding is not a
number, which fails the generation in mid-stream.
"""

import json
import shutil
import struct
from itertools import pairwise

import numpy as np
from harness import FIXTURES

REASONING = "Let me see."
ANSWER = "It is 歪😸é, ABCDEFGHIJ?\nDone."
ARGUMENTS = {"city": "Oslo"}
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

THOUGHT = ["<think>", "Let me", " see.", "</think>", "\n\n"]
WORDS = ["It is ", ", ABCDE", "FGH", "IJ", "?\n", "Done."]
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": ', '"Oslo"}', "}\n", "</tool_call>"]
ADDED = [*THOUGHT, *WORDS, *CALL, "Broken"]
IDS = {text: 384 + i for i, text in enumerate(ADDED)}
END, NEWLINE = 2, 201
TO_CALL = {str(IDS["<tool_call>"]): 15}
TO_FAILURE = {str(IDS["Broken"]): 15}

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content or "" }}\
{% for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}{{ "<think></think>\\n\\n" }}{% endif %}{% endif %}"""


def edit(path, change):
    value = json.loads(path.read_text(encoding="utf-8"))
    change(value)
    path.write_text(json.dumps(value), encoding="utf-8")
    return value


def write(folder):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "qwen3" / name, folder)
    edit(folder / "config.json", lambda c: c.update(vocab_size=416, tie_word_embeddings=False))
    edit(folder / "tokenizer_config.json", lambda c: c.update(chat_template=TEMPLATE))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [{"id": token, "content": text, **flags} for text, token in IDS.items()]
    vocabulary = edit(folder / "tokenizer.json", lambda t: t["added_tokens"].extend(added))["model"]["vocab"]

    # A token for each byte, in GPT-2's spelling, so that characters are split over tokens.
    spell = {byte: chr(byte + 162 if byte <= 160 else 323 if byte == 173 else byte) for byte in range(128, 256)}
    split = [vocabulary[spell[byte]] for byte in "歪😸é".encode()]
    thought, words, call = ([IDS[text] for text in texts] for texts in (THOUGHT, WORDS, CALL))
    links = [(a, b, 40) for a, b in pairwise([NEWLINE, *thought, words[0], *split, *words[1:], END])]
    links += [(a, b, 40) for a, b in pairwise([*call, END])]
    links += [(thought[-1], call[0], 30), (words[0], IDS["Broken"], 30)]

    # Each token of the script has a dimension of its own. All others share the first, and end the text.
    dimensions = {token: 1 + i for i, token in enumerate({a: None for a, _, _ in links})}
    embedding, head = np.zeros((2, 416, 128), "<f4")
    for token in range(416):
        embedding[token, dimensions.get(token, 0)] = 1
    embedding[IDS["Broken"]] = np.nan
    head[END, 0] = 40
    for a, b, logit in links:
        head[b, dimensions[a]] = logit

    source = (FIXTURES / "qwen3/model.safetensors").read_bytes()
    shapes = json.loads(source[8 : 8 + struct.unpack("<Q", source[:8])[0]])
    tensors = {name: np.zeros(entry["shape"], "<f4") for name, entry in shapes.items() if "shape" in entry}
    tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    tensors["model.norm.weight"] += 128**-0.5
    header, data = {}, b""
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
