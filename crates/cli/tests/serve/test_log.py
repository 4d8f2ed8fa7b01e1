"""The log and the histograms."""

import contextlib
import re
import signal

from harness import CHAT, COMPLETIONS, FIXTURES, HELLO, PATIENCE, Server, until

MODEL = FIXTURES / "qwen3"
SHORT = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}


def log_entries(server, count):
    """The fields of each request's line, once there are so many."""
    until(lambda: server.log.count(" status=") >= count)
    found = [line for line in server.log.splitlines() if " status=" in line]
    return [dict(re.findall(r'(\w+)=("[^"]*"|\S+)', line)) | {"line": line} for line in found]


def test_each_request_has_one_line_with_its_tokens_and_times():
    with Server(MODEL, "--context", 250_000) as server:
        server.json("/health")
        usage = server.json(COMPLETIONS, SHORT | {"prompt": [9] * 100})["usage"]
        server.request(COMPLETIONS, SHORT | {"prompt": [9] * 100, "stream": True})
        log_entries(server, 2)
        server.json(CHAT, {"messages": HELLO, "n": 0}, 400)
        with contextlib.closing(server.send(COMPLETIONS, SHORT | {"max_tokens": -1})):
            server.until_load(1)
        whole, streamed, refused, abandoned = log_entries(server, 4)
    assert "POST /v1/completions" in whole["line"] and {"queue_ms", "prefill_ms", "decode_ms", "total_ms"} < set(whole)
    counts = [
        (line["status"], line["prompt_tokens"], line["cached_tokens"], line["new_tokens"]) for line in (whole, streamed)
    ]
    assert usage["total_tokens"] == 103 and counts == [("200", "100", "0", "3"), ("200", "100", "99", "3")]
    assert refused["status"] == "400" and "`n`: must be" in refused["reason"]
    assert (abandoned["status"], abandoned["finish"]) == ("499", "hung_up")


def test_no_text_of_a_request_is_logged_and_an_ignored_field_only_once(tmp_path):
    (tmp_path / "template").write_text(
        "{{ raise_exception(messages[0].content) if messages[0].role == 'system' else 1 }}"
    )
    secret = 'a\\" private: words'
    bodies = [
        {"messages": [{"role": "user", "content": secret}], "extra": secret, "max_tokens": 1},
        {"messages": [{"role": secret, "content": "a"}], "extra": 1, "temperature": secret, "stop": {secret: 1}},
        {"messages": [{"role": "system", "content": secret}], "chat_template_kwargs": secret},
        {"messages": [{"role": "system", "content": secret}, *HELLO], "max_tokens": 1},
        {"messages": HELLO, "grammar": "start: private"},
        {"messages": HELLO, "json_schema": {"type": "private"}},
        {"messages": HELLO, "json_schema": {"const": {"private": None}, "not": {}}},
    ]
    with Server(MODEL, "--chat-template", tmp_path / "template") as server:
        statuses = [server.request(CHAT, body).status for body in bodies]
        assert [int(line["status"]) for line in log_entries(server, len(bodies))] == statuses
    assert {200, 400, 500} == set(statuses) and "private" not in server.log and server.log.count("extra") == 1


def test_a_long_prefill_shows_its_progress():
    with Server(MODEL, "--context", 1_000_000) as server:
        with contextlib.closing(server.send(COMPLETIONS, SHORT | {"prompt": [9] * 999_000})):
            until(lambda: re.search(r"prefill progress: [1-9]\d* of 999000 tokens", server.log))


def test_a_log_that_nobody_reads_holds_nothing_up():
    with Server(MODEL, reads_log=False) as server:
        for _ in range(1000):
            server.json("/" + "x" * 100, status=404)
        assert server.json(COMPLETIONS, SHORT)["choices"]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


def test_the_latency_histograms_count_generations_and_tokens():
    with Server(MODEL) as server:
        server.json(COMPLETIONS, SHORT | {"n": 2})
        metrics = server.metrics()
    phases = [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    for name in ["time_to_first_token", "e2e_request_latency", "request_time_per_output_token", *phases]:
        assert metrics[f"{name}_seconds_count"] == metrics[f"{name}_seconds_bucket"] == 2
    assert metrics["inter_token_latency_seconds_count"] == 4
    parts = sum(metrics[f"{phase}_seconds_sum"] for phase in phases[:3])
    assert abs(parts - metrics["e2e_request_latency_seconds_sum"]) < 1e-6 < metrics["time_to_first_token_seconds_sum"]


def test_the_phases_of_the_start_are_logged_only_with_debug():
    for options, is_logged in ([], False), (["--debug"], True):
        with Server(MODEL, *options) as server:
            server.json(COMPLETIONS, SHORT)
            log_entries(server, 1)
        assert ("DEBUG the model is ready" in server.log) == is_logged
