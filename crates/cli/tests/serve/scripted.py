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

FIXTURE_VOCABULARY = 384
VOCABULARY = 416
HIDDEN_SIZE = 128
# The logit of the script's next token, and that of a branch off the script, which wins only with the bias.
SCRIPT_LOGIT = 40
BRANCH_LOGIT = 30
BRANCH_BIAS = 15

# Each of these texts is one token, which is added to the fixture's.
THOUGHT = ["<think>", "Let me", " see.", "</think>", "\n\n"]
WORDS = ["It is ", ", ABCDE", "FGH", "IJ", "?\n", "Done."]
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": ', '"Oslo"}', "}\n", "</tool_call>"]
ADDED = [*THOUGHT, *WORDS, *CALL, "Broken"]
IDS = {text: FIXTURE_VOCABULARY + i for i, text in enumerate(ADDED)}
END = 2
# The prompt's last token, at which the script begins.
NEWLINE = 201
# Values for `logit_bias`.
TO_CALL = {str(IDS["<tool_call>"]): BRANCH_BIAS}
TO_FAILURE = {str(IDS["Broken"]): BRANCH_BIAS}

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
    """Applies `change` to a JSON file in place, and returns the new content."""
    value = json.loads(path.read_text(encoding="utf-8"))
    change(value)
    path.write_text(json.dumps(value), encoding="utf-8")
    return value


def write(folder):
    """Writes the model into an existing folder, and returns that."""
    vocabulary = _write_text_files(folder, TEMPLATE, IDS)
    tensors = _weights(_transitions(vocabulary), END)
    tensors["model.embed_tokens.weight"][IDS["Broken"]] = np.nan
    save_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_reciter(folder, template, texts, special):
    """Writes a model that answers any prompt with `texts`, which are all different. Each is one token, and a control
    token if it is in `special`. The prompt must not end with one of them."""
    ids = {text: FIXTURE_VOCABULARY + i for i, text in enumerate(texts)}
    _write_text_files(folder, template, ids, special)
    transitions = dict.fromkeys(pairwise([*ids.values(), END]), SCRIPT_LOGIT)
    save_safetensors(folder / "model.safetensors", _weights(transitions, ids[texts[0]]))
    return folder


def _write_text_files(folder, template, ids, special=()):
    """Writes the config, and the fixture's tokenizer with `ids` added. Returns the fixture's own vocabulary."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "qwen3" / name, folder)
    edit(folder / "config.json", lambda config: config.update(vocab_size=VOCABULARY, tie_word_embeddings=False))
    edit(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": token, "content": text, "special": text in special, **flags} for text, token in ids.items()]
    tokenizer = edit(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].extend(added))
    return tokenizer["model"]["vocab"]


def _spell_byte(byte):
    """The character by which GPT-2's byte-level vocabulary spells a byte of 128 or more."""
    if byte <= 160:
        return chr(byte + 162)
    return chr(323 if byte == 173 else byte)


def _transitions(vocabulary):
    """The script, as the logit that each token gives to a next one: {(token, next token): logit}."""
    thought = [IDS[text] for text in THOUGHT]
    words = [IDS[text] for text in WORDS]
    call = [IDS[text] for text in CALL]
    # These characters come a byte at a time, so that each is split over several tokens.
    split_characters = [vocabulary[_spell_byte(byte)] for byte in "歪😸é".encode()]
    answer_path = [NEWLINE, *thought, words[0], *split_characters, *words[1:], END]
    transitions = dict.fromkeys([*pairwise(answer_path), *pairwise([*call, END])], SCRIPT_LOGIT)
    transitions[thought[-1], call[0]] = BRANCH_LOGIT
    transitions[words[0], IDS["Broken"]] = BRANCH_LOGIT
    return transitions


def _weights(transitions, after_others):
    """The fixture's tensors, all zero but for a one-hot embedding and a head that holds the transitions."""
    # Each token of the script has a dimension of its own. All others share the first, and lead to `after_others`.
    dimensions = {}
    for token, _ in transitions:
        dimensions.setdefault(token, 1 + len(dimensions))
    embedding = np.zeros((VOCABULARY, HIDDEN_SIZE), "<f4")
    for token in range(VOCABULARY):
        embedding[token, dimensions.get(token, 0)] = 1
    head = np.zeros((VOCABULARY, HIDDEN_SIZE), "<f4")
    head[after_others, 0] = SCRIPT_LOGIT
    for (token, next_token), logit in transitions.items():
        head[next_token, dimensions[token]] = logit

    source = (FIXTURES / "qwen3/model.safetensors").read_bytes()
    (header_bytes,) = struct.unpack("<Q", source[:8])
    header = json.loads(source[8 : 8 + header_bytes])
    tensors = {name: np.zeros(entry["shape"], "<f4") for name, entry in header.items() if "shape" in entry}
    tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    # With this weight, the final RMS norm leaves a one-hot vector as it is.
    tensors["model.norm.weight"] += HIDDEN_SIZE**-0.5
    return tensors


def save_safetensors(path, tensors):
    header = {}
    data = b""
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.tobytes()
    header_json = json.dumps(header).encode()
    # The data must begin at a multiple of 8 bytes.
    header_json += b" " * (-len(header_json) % 8)
    path.write_bytes(struct.pack("<Q", len(header_json)) + header_json + data)
