"""Answers, logits and errors, checked against what transformers and PEFT recorded."""

import json
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from conftest import FIXTURES, LLAMA, RECORD

import lowbeam

IDS = RECORD["input_ids"]
GREEDY = RECORD["greedy_ids"]
EXACT = {"max_tokens": len(GREEDY), "temperature": 0, "ignore_eos": True}


def test_every_kind_of_prompt_gives_the_recorded_tokens(model):
    assert model.tokenize(RECORD["prompt"]) == IDS
    for prompt in [RECORD["prompt"], IDS, tuple(IDS), np.array(IDS), RECORD["messages"]]:
        answer = model.generate(prompt, **EXACT)
        assert (answer.tokens, answer.finish, answer.prompt_tokens) == (GREEDY, "max_tokens", len(IDS))
    assert model.chat(RECORD["messages"], **EXACT).text == str(answer) == model.detokenize(GREEDY)
    assert answer.cached_tokens == len(IDS) - 1
    assert model.chat("Hi", **EXACT).tokens == model.generate([{"role": "user", "content": "Hi"}], **EXACT).tokens


def test_logits_are_an_array_of_the_recorded_ones(model):
    logits = model.logits(IDS)
    assert (logits.dtype, logits.shape, logits.flags.writeable) == (np.float32, (len(IDS), model.vocabulary), True)
    np.testing.assert_allclose(np.logaddexp.reduce(logits, axis=1), RECORD["logsumexp"], atol=1e-3)
    np.testing.assert_allclose(model.logits(RECORD["prompt"], first=-1), [RECORD["last_logits"]], atol=1e-3)
    answer = model.generate(IDS, max_tokens=1, temperature=0, logprobs=3)
    expected = np.sort(RECORD["last_logits"])[::-1][:3] - RECORD["logsumexp"][-1]
    np.testing.assert_allclose(
        [*answer.logprobs, *answer.top_logprobs[0].values()], [expected[0], *expected], atol=1e-3
    )


def test_a_skill_gives_pefts_logits_and_leaves_the_base_alone(model):
    records = {
        path.parent: json.loads(path.read_text(encoding="utf-8")) for path in FIXTURES.glob("lora/*/expected.json")
    }
    folder, record = min((folder, record) for folder, record in records.items() if record["base"] == "llama")
    np.testing.assert_allclose(model.skill(folder).logits(record["input_ids"], -1)[0], record["last_logits"], atol=1e-3)
    assert model.generate(IDS, **EXACT).tokens == GREEDY


def test_a_batch_longer_than_the_queue_keeps_its_order():
    model = lowbeam.Model(LLAMA, device="cpu", sequences=2, queue=1, deterministic=True)
    prompts = [IDS[:count] for count in range(1, 20)]
    answers = model.batch(iter(prompts), **EXACT)
    assert [answer.tokens for answer in answers] == [model.generate(prompt, **EXACT).tokens for prompt in prompts]


class Verdict(pydantic.BaseModel, extra="forbid"):
    sure: bool
    colour: Literal["red", "green"]


@pytest.mark.filterwarnings("ignore::lowbeam.LoadWarning")
def test_schemas_patterns_and_tools_hold():
    model = lowbeam.Model(LLAMA, device="cpu", context=2048)
    schema = Verdict.model_json_schema()
    for given in [schema, Verdict]:
        jsonschema.validate(model.chat("Well?", schema=given, temperature=1, seed=1).json(), schema)
    assert model.generate("a", regex="yes|no").text in ("yes", "no")
    function = {"name": "judge", "parameters": schema}
    for tool in [function, {"type": "function", "function": function}]:
        answer = model.chat("Well?", tools=[tool], tool_choice="judge")
        assert answer.tool_calls[0].name == "judge"
        jsonschema.validate(answer.message()["tool_calls"][0]["function"]["arguments"], schema)


def test_sampling_options_arrive(model):
    def sample(seed):
        return model.generate(IDS, max_tokens=12, temperature=np.float32(2), seed=seed).tokens

    assert sample(1) == sample(1) != sample(2)
    assert model.generate(IDS, logit_bias={7: 100}, top_k=None, **EXACT).tokens == [7] * len(GREEDY)
    assert model.generate(IDS, logit_bias={model.tokenize("a")[-1]: 100}, stop="aa").finish == "stop_string"


def test_a_model_can_be_split():
    assert "with layer 1, the head" in lowbeam.Model(LLAMA, device=["cpu", "cpu"], layers=[1]).device


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda _: lowbeam.Model("/no/such/model"), lowbeam.NotFoundError, "/no/such/model"),
        (lambda _: lowbeam.Model(LLAMA / "config.json"), lowbeam.ModelError, "config.json"),
        (lambda _: lowbeam.Model(LLAMA, device="cuda:99"), lowbeam.DeviceError, "cuda:99"),
        (lambda _: lowbeam.Model(LLAMA, device="gpu"), lowbeam.InvalidOptionError, "not a device"),
        (lambda _: lowbeam.Model(LLAMA, device="cpu", wgpu_profile="amd"), lowbeam.InvalidOptionError, "wgpu device"),
        (lambda _: lowbeam.Model(LLAMA, contxt=5), TypeError, "contxt"),
        (lambda model: model.generate("a", temperature=-1), lowbeam.InvalidOptionError, "temperature"),
        (lambda model: model.generate("a", top_p=float("nan")), lowbeam.InvalidOptionError, "float"),
        (lambda model: model.generate("a", max_tokens=-1), lowbeam.InvalidOptionError, "max_tokens"),
        (lambda model: model.generate("a", regex="a", schema={}), lowbeam.InvalidOptionError, "only one"),
        (lambda model: model.generate("a", regex="("), lowbeam.InvalidInputError, "regex"),
        (lambda model: model.generate("a", tools=[]), TypeError, "raw prompt"),
        (lambda model: model.generate(b"a"), TypeError, "bytes"),
        (lambda model: model.generate([]), lowbeam.InvalidInputError, "no tokens"),
        (lambda model: model.generate([-1]), lowbeam.InvalidInputError, "vocabulary"),
        (lambda model: model.generate([1] * 100_000), lowbeam.ContextExceededError, "100000"),
        (lambda model: model.chat([{"content": "a"}]), lowbeam.InvalidInputError, "role"),
        (lambda model: model.batch("abc"), lowbeam.InvalidInputError, "list"),
        (lambda model: model.logits([1], first=1), lowbeam.InvalidInputError, "position"),
    ],
)
def test_errors_are_specific(model, call, error, words):
    with pytest.raises(error, match=words):
        call(model)
