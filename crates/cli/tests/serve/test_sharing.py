"""Many clients on one model: the queue, the prefix cache, determinism and hang-ups."""

import contextlib
import itertools
import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from harness import CHAT, COMPLETIONS, FIXTURES, MESSAGES, RESPONSES, Server, events, until, whole_and_streamed

ENDLESS = {"prompt": [5], "max_tokens": 10**9, "ignore_eos": True}
# Full attention, a sliding window, and recurrent state.
FAMILIES = ["qwen3", "gemma3", "qwen3_5"]

SOAK_WARM_UP_REQUESTS = 500
# The soak test runs at most so many windows, each of `--soak` requests.
SOAK_WINDOWS = 3
# How much the resident memory may grow in one window.
SOAK_GROWTH_LIMIT_KB = 2048


def random_ids(seed, count):
    return random.Random(seed).choices(range(3, 384), k=count)


def seeded(prompt, tokens=24):
    options = {"seed": 1, "temperature": 1, "logprobs": 3, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": tokens, **options}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seeded_request_is_the_same_cold_warm_partly_shared_and_among_31_others(family):
    request = seeded(random_ids(0, 200))
    args = [FIXTURES / family, "--deterministic", "--context", 100_000]
    with Server(*args) as server:
        cold = server.json(COMPLETIONS, request)
        warm = server.json(COMPLETIONS, request)
    with Server(*args) as server:
        # A model with state keeps a state checkpoint where prompts have been seen to part.
        for seed in (1, 2):
            server.json(COMPLETIONS, seeded(request["prompt"][:140] + random_ids(seed, 60), 1))
        partly = server.json(COMPLETIONS, request)
    with Server(*args) as server, contextlib.ExitStack() as stack:
        for i in range(31):
            stack.callback(server.send(COMPLETIONS, ENDLESS | {"prompt": random_ids(10 + i, 1 + 3 * i)}).close)
        server.until_load(31)
        among = server.json(COMPLETIONS, request)
        assert server.metrics()["num_requests_running"] >= 31
    assert cached(cold) == cached(among) == 0 < cached(partly) <= 140 < cached(warm)
    assert cold["choices"] == warm["choices"] == partly["choices"] == among["choices"]


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_together_exceed_the_cache_are_all_answered(family):
    requests = [seeded(random_ids(i, 60), 300) for i in range(6)]
    with Server(FIXTURES / family, "--deterministic", "--cache-tokens", 512) as server:
        connections = [server.send(COMPLETIONS, request) for request in requests]
        together = [json.load(connection.getresponse()) for connection in connections]
        assert server.until_load(0)["num_preemptions_total"] > 0
        for request, reply in zip(requests, together, strict=True):
            assert reply["usage"]["completion_tokens"] == 300
            assert reply["choices"] == server.json(COMPLETIONS, request)["choices"]


@pytest.fixture(scope="module")
def narrow():
    """One generation at a time and two in the queue, with a context that no test has the time to fill."""
    sizes = ["--context", 1_000_000, "--cache-tokens", 1_000_000, "--chunk", 16]
    with Server(FIXTURES / "qwen3", "--sequences", 1, "--queue", 2, *sizes) as server:
        yield server


def assert_stopped(server):
    """Nothing runs or holds pages, and the next request takes only its own steps."""
    before = server.until_load(0)
    assert before["kv_cache_usage_perc"] == 0
    assert server.json(COMPLETIONS, ENDLESS | {"max_tokens": 3})["usage"]["completion_tokens"] == 3
    after = server.until_load(0)
    assert after["steps_total"] - before["steps_total"] == 3
    return before


@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "in mid-stream"])
def test_a_hang_up_while_generating(narrow, stream):
    before = narrow.until_load(0)["generation_tokens_total"]
    with contextlib.closing(narrow.send(COMPLETIONS, ENDLESS | {"stream": stream})) as connection:
        until(lambda: narrow.metrics()["generation_tokens_total"] > before)
        assert 0 < narrow.metrics()["kv_cache_usage_perc"] < 1
        if stream:
            assert connection.getresponse().readline().startswith(b"data: ")
    assert_stopped(narrow)


@whole_and_streamed
def test_a_hang_up_in_prefill(narrow, stream):
    before = narrow.until_load(0)
    with contextlib.closing(narrow.send(COMPLETIONS, {"prompt": [8 if stream else 7] * 500_000, "stream": stream})):
        until(lambda: narrow.metrics()["steps_total"] > before["steps_total"])
    assert assert_stopped(narrow)["generation_tokens_total"] == before["generation_tokens_total"]


@whole_and_streamed
def test_a_hang_up_while_queued(narrow, stream):
    with contextlib.closing(narrow.send(COMPLETIONS, ENDLESS)):
        narrow.until_load(1)
        with contextlib.closing(narrow.send(COMPLETIONS, ENDLESS | {"stream": stream})):
            narrow.until_load(1, 1)
        narrow.until_load(1, 0)
    assert_stopped(narrow)


def test_a_full_queue_answers_429(narrow):
    with contextlib.closing(narrow.send(COMPLETIONS, ENDLESS | {"n": 2})):
        narrow.until_load(1, 1)
        # There is room for one of these, which must not be left running.
        narrow.json(COMPLETIONS, ENDLESS | {"n": 2}, 429)
        narrow.until_load(1, 1)
        with contextlib.closing(narrow.send(COMPLETIONS, ENDLESS)):
            narrow.until_load(1, 2)
            with pytest.raises(openai.RateLimitError) as refusal:
                narrow.chat(stream=True)
            assert refusal.value.response.headers["retry-after"] == "1"
    assert_stopped(narrow)


def test_metrics_have_what_the_inference_gateway_reads(narrow):
    text = narrow.request("/metrics").data.decode()
    assert 'vllm:cache_config_info{block_size="64",num_gpu_blocks="15625"} 1\n' in text
    for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "gpu_cache_usage_perc"):
        assert f'# TYPE vllm:{name} gauge\nvllm:{name}{{model_name="qwen3"}} ' in text


def mixed_request(server, seed):
    """One request of any kind. Returns what became of it."""
    rng = random.Random(seed)
    tokens = rng.randint(1, rng.choice([8, 8, 70]))
    stream = rng.random() < 0.5
    fits = rng.random() < 0.98
    shared = rng.choice(["", "x" * 70, "y" * 140]) if fits else "z" * 600
    text = shared + "".join(rng.choices("0123456789", k=rng.randint(1, 30)))
    messages = [{"role": "user", "content": text}]
    n = rng.choice([1, 1, 2])
    path, body, expected_tokens = rng.choice(
        [
            (COMPLETIONS, {"prompt": text, "max_tokens": tokens, "n": n, "logprobs": 2}, n * tokens),
            (CHAT, {"messages": messages, "max_tokens": tokens, "n": n}, n * tokens),
            (RESPONSES, {"input": text, "max_output_tokens": tokens, "store": False}, tokens),
            (MESSAGES, {"messages": messages, "max_tokens": tokens}, tokens),
        ]
    )
    body |= {"stream": stream, "ignore_eos": True, "temperature": rng.choice([0, 1])}
    if "n" in body:
        body["stream_options"] = {"include_usage": True}
    if rng.random() < 0.1:
        with contextlib.closing(server.send(path, body)) as connection:
            if stream and rng.random() < 0.7:
                connection.getresponse().read(rng.choice([1, 600]))
        return "hung up"
    response = server.request(path, body)
    assert response.status == (200 if fits else 400), response.data
    if not fits:
        return "refused"
    if stream:
        # Anthropic's last event, `message_stop`, follows the one with the usage.
        last = events(response.data)[-2 if path == MESSAGES else -1]
    else:
        last = json.loads(response.data)
    usage = last.get("response", last)["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == expected_tokens
    return "answered"


def resident_kb(server):
    """The resident memory of the server's process. It is measured only on Linux, and is 0 elsewhere."""
    if sys.platform != "linux":
        return 0
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1])


def test_soak(request):
    window = request.config.getoption("--soak")
    with Server(FIXTURES / "qwen3", "--cache-tokens", 512) as server, ThreadPoolExecutor(64) as clients:
        seeds = itertools.count()

        def run(count):
            """Sends `count` requests that have not been sent before, and counts their outcomes."""
            outcomes = Counter(clients.map(lambda seed: mixed_request(server, seed), itertools.islice(seeds, count)))
            assert server.until_load(0)["kv_cache_usage_perc"] == 0
            return outcomes

        run(SOAK_WARM_UP_REQUESTS)
        # Memory also grows while the server settles: blocking threads start late, each with its own stack and
        # allocator arena, and the heap fragments. A leak grows in every window, and settling does not, so one window
        # under the limit is enough.
        growths_kb = []
        for _ in range(SOAK_WINDOWS):
            before_kb = resident_kb(server)
            outcomes = run(window)
            growths_kb.append(resident_kb(server) - before_kb)
            print(dict(outcomes), f"resident: {before_kb} kB before, and {growths_kb[-1]} kB more after")
            assert outcomes["answered"] > 0.8 * window and outcomes["hung up"] > 0.08 * window
            if growths_kb[-1] < SOAK_GROWTH_LIMIT_KB:
                break
        assert min(growths_kb) < SOAK_GROWTH_LIMIT_KB, growths_kb
        assert server.metrics()["num_preemptions_total"] > 0
        # One request can still have the whole of its context.
        reply = server.json(COMPLETIONS, ENDLESS | {"prompt": [9] * 500, "max_tokens": 9})
        assert reply["usage"]["total_tokens"] == 509
