"""/v1/completions, the small routes, and `bench --serve`."""

import json
import shutil

import numpy as np
import openai
import pytest
from harness import COMPLETIONS, FIXTURES, Server, events, lowbeam
from scripted import ANSWER, IDS, TO_FAILURE, edit

# The client marks this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
EXPECTED = json.loads((FIXTURES / "qwen3/expected.json").read_text(encoding="utf-8"))


def test_text_and_ids_continue_as_in_transformers(tiny):
    options = {"model": "any", "max_tokens": len(EXPECTED["greedy_ids"]), "extra_body": {"return_token_ids": True}}
    for prompt in (EXPECTED["prompt"], EXPECTED["input_ids"]):
        (choice,) = tiny.openai.completions.create(prompt=prompt, temperature=0, **options).choices
        assert (choice.token_ids, choice.finish_reason) == (EXPECTED["greedy_ids"], "length")


def test_several_prompts_with_several_answers(tiny):
    def complete(prompt, **options):
        return tiny.openai.completions.create(model="any", prompt=prompt, extra_body=greedy, **options)

    greedy = {"ignore_eos": True, "temperature": 0}
    together = complete(["One", "Two or more"], n=2)
    alone = [complete("One"), complete("Two or more")]
    texts = [alone[i // 2].choices[0].text for i in range(4)]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(texts))
    assert together.usage.prompt_tokens == sum(single.usage.prompt_tokens for single in alone)
    assert together.usage.completion_tokens == 4 * 16


def test_a_job_that_takes_many_time_slices_to_start_keeps_its_order(tiny):
    """Each answer compiles the long list of choices anew."""
    extra = {"guided_choice": [f"{i * 7919:x}" for i in range(2000)], "temperature": 1, "prompt": "a"}
    choices = tiny.json(COMPLETIONS, extra | {"n": 12, "seed": 0})["choices"]
    assert [choice["index"] for choice in choices] == list(range(12))
    assert choices[-1]["text"] == tiny.json(COMPLETIONS, extra | {"seed": 11})["choices"][0]["text"]


def test_a_stream_has_an_event_for_each_token_and_joins_to_the_whole(script):
    options = {"model": "any", "prompt": [IDS["\n\n"]], "max_tokens": 50, "logprobs": 2}
    (whole,) = script.openai.completions.create(**options).choices
    assert (whole.text, whole.finish_reason) == (ANSWER, "stop")
    assert whole.logprobs.tokens[:2] == ["It is ", r"bytes:\xe6"]
    assert whole.logprobs.text_offset[:5] == [0, 6, 7, 7, 7]
    assert whole.logprobs.top_logprobs[0] == pytest.approx({"It is ": 0, "<tool_call>": -10}, abs=0.01)

    # The client's type has no room for a null finish_reason, which OpenAI sends too.
    lenient = openai.OpenAI(base_url=script.openai.base_url, api_key="unused")
    choices = [chunk.choices[0] for chunk in lenient.completions.create(stream=True, **options)]
    assert "".join(choice.text for choice in choices) == ANSWER and choices[-1].finish_reason == "stop"
    assert all(len(choice.logprobs.tokens) == 1 for choice in choices[:-1])
    for key, values in whole.logprobs.model_dump().items():
        assert [value for choice in choices for value in getattr(choice.logprobs, key)] == values


def test_a_failure_ends_a_stream_with_an_error(script):
    body = {"prompt": [IDS["\n\n"]], "stream": True, "logit_bias": TO_FAILURE}
    assert events(script.request(COMPLETIONS, body).data)[-1]["error"]["type"] == "server_error"


def test_a_full_context_ends_an_answer(tiny):
    reply = tiny.json(COMPLETIONS, {"prompt": [5] * 508, "max_tokens": 100, "ignore_eos": True})
    assert reply["choices"][0]["finish_reason"] == "length" and reply["usage"]["completion_tokens"] in (4, 5)


def test_tokenize_and_detokenize(tiny):
    for body in ({key: EXPECTED[key]} for key in ("messages", "prompt")):
        assert tiny.json("/tokenize", body)["tokens"] == EXPECTED["input_ids"]
    tokens = tiny.json("/tokenize", {"content": "The café 歪"})["tokens"]
    assert tiny.json("/detokenize", {"tokens": tokens}) == {"prompt": "The café 歪", "content": "The café 歪"}
    assert tiny.json("/detokenize", {"tokens": [384]}, 400)["error"]["param"] == "tokens"


def test_tokenize_adds_bos_as_each_dialect_does(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3", tmp_path / "model")
    edit(folder / "tokenizer_config.json", lambda config: config.update(add_bos_token=True))
    with Server(folder) as server:

        def tokens(**body):
            return server.json("/tokenize", body)["tokens"]

        bare = tokens(content="Hello")
        assert tokens(prompt="Hello", add_special_tokens=False) == bare
        assert tokens(prompt="Hello") == tokens(content="Hello", add_special=True) == [0, *bare]
        assert tokens(content="<|endoftext|>Hello") == [0, *bare]


def test_models_and_names(tiny):
    assert [(model.id, model.max_model_len) for model in tiny.openai.models.list()] == [("qwen3", 512)]
    assert tiny.json("/health") == {"status": "ok"}
    with Server(FIXTURES / "qwen3", "--name", 'owner/"one"', "--name", "two") as server:
        assert [model.id for model in server.openai.models.list()] == ['owner/"one"', "two"]
        assert server.openai.models.retrieve('owner/"one"').id == 'owner/"one"'
        assert server.json(COMPLETIONS, {"prompt": "a", "model": "two"})["model"] == "two"
        assert server.json(COMPLETIONS, {"prompt": "a"})["model"] == 'owner/"one"'
        with pytest.raises(openai.NotFoundError) as refusal:
            server.chat()
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
        assert rb'vllm:num_requests_waiting{model_name="owner/\"one\""} 0' in server.request("/metrics").data


def test_a_shape_serves_token_ids():
    with Server("--shape", "qwen3-0.6b", "--codec", "q1", "--context", 256) as server:
        body = {"prompt": [1, 2, 3], "max_tokens": 5, "stream": True, "return_token_ids": True}
        choices = [event["choices"][0] for event in events(server.request(COMPLETIONS, body).data)]
        assert [len(choice["token_ids"]) for choice in choices[:5]] == [1] * 5
        assert "tokenizer" in server.json(COMPLETIONS, {"prompt": "text"}, 400)["error"]["message"]


def test_bench_drives_its_own_server_or_another(tiny):
    options = ["--serve", "--batch", "1,3", "-p", 10, "-n", 20, "--prefix", 128, "-r", 2, "--json"]
    before = tiny.metrics()["generation_tokens_total"]
    for target in (["--url", f"{tiny.url}/v1"], [FIXTURES / "qwen3", "-t", 1, "--device", "cpu"]):
        ran = lowbeam("bench", *target, *options)
        assert ran.returncode == 0, ran.stderr
        results = json.loads(ran.stdout)
        assert [(r["streams"], r["cached_tokens"], len(r["samples"])) for r in results] == [(1, 128, 2), (3, 128, 2)]
        for result in results:
            assert result["tokens_per_second"] > 0 and result["cold_first_token_ms"] > 0
            assert all(result[key]["p50"] <= result[key]["p99"] for key in ("first_token_ms", "inter_token_ms"))
    # Three runs of each test, each after a lone request for one token.
    assert tiny.metrics()["generation_tokens_total"] - before == 3 * (1 + 20) + 3 * (1 + 3 * 20)

    refused = lowbeam("bench", "--serve", "--url", tiny.url, "-p", 600)
    assert refused.returncode == 1 and "400" in refused.stderr and "512" in refused.stderr
    for wrong in (["-n", 0], ["--threads", 2], ["--depth", 5]):
        assert lowbeam("bench", "--serve", "--url", tiny.url, *wrong).returncode == 2


def test_an_echo_has_the_prompts_log_probabilities_as_in_transformers(tiny):
    ids = EXPECTED["input_ids"]
    logits = np.array(EXPECTED["last_logits"])
    following = EXPECTED["greedy_ids"][0]
    body = {"prompt": [[*ids, following]], "echo": True, "logprobs": 1, "temperature": 0}
    (scored,) = tiny.json(COMPLETIONS, body | {"max_tokens": 0})["choices"]
    logprobs = scored["logprobs"]["token_logprobs"]
    assert len(logprobs) == len(ids) + 1 and logprobs[0] is scored["logprobs"]["top_logprobs"][0] is None
    assert logprobs[-1] == pytest.approx(logits[following] - np.logaddexp.reduce(logits), abs=0.02)
    # The prompt is scored again, although it is in the prefix cache by now.
    (longer,) = tiny.json(COMPLETIONS, body | {"max_tokens": 1})["choices"]
    assert longer["logprobs"]["token_logprobs"][:-1] == logprobs


def test_an_echo_begins_each_answer_streamed_or_not(tiny):
    body = {"prompt": ["One é", "Two"], "n": 2, "echo": True, "logprobs": 0, "max_tokens": 2, "temperature": 0}
    plain = tiny.json(COMPLETIONS, body | {"echo": False})["choices"]
    chunks = [event["choices"][0] for event in events(tiny.request(COMPLETIONS, body | {"stream": True}).data)]
    for index, choice in enumerate(tiny.json(COMPLETIONS, body)["choices"]):
        prompt = body["prompt"][index // 2]
        assert choice["text"] == prompt + plain[index]["text"] and choice["logprobs"]["text_offset"][-2] == len(prompt)
        answer_chunks = [chunk for chunk in chunks if chunk["index"] == index]
        assert "".join(chunk["text"] for chunk in answer_chunks) == choice["text"]
        assert [token for chunk in answer_chunks for token in chunk["logprobs"]["tokens"]] == choice["logprobs"][
            "tokens"
        ]
