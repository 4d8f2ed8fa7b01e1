"""`lowbeam cluster` on a real Ray cluster, which it starts on loopback with usage statistics off."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest

import lowbeam

LLAMA = Path(__file__).parents[4] / "tests/fixtures/hf/llama"
COMMAND = [sys.executable, "-m", "lowbeam", "cluster"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "LOWBEAM_API_KEY": "secret",
}
# Only a failing test waits for so many seconds.
PATIENCE = 120
SEQUENCES = 4
# These are only ever values of headers. Every connection goes to the cluster on loopback.
ALLOWED_HOST = "box.example"
ALLOWED_ORIGIN = "https://page.example"
ENDLESS = {"max_tokens": 200_000, "extra_body": {"ignore_eos": True}}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return result


def user(text):
    return [{"role": "user", "content": text}]


class Cluster:
    def __init__(self, process, url):
        self.process = process
        self.url = url
        options = {"api_key": "secret", "max_retries": 0, "timeout": PATIENCE}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def chat(self, messages, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def get_metrics(self, **headers):
        """The status and the text of `/metrics`, which is asked without the API key."""
        address = urllib.parse.urlsplit(self.url).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("GET", "/metrics", headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        """One metric's value for each replica."""
        status, text = self.get_metrics()
        assert status == 200, text
        samples = re.findall(rf'^vllm:{name}{{replica="(\w+)".* (\d+)$', text, re.MULTILINE)
        return {replica: int(value) for replica, value in samples}

    def replicas(self):
        """The process ids of the replicas. Only processes that descend from our command count."""
        listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,args="], text=True)
        rows = [line.split(None, 2) for line in listing.splitlines()]
        descendants = {str(self.process.pid)}
        while more := {pid for pid, parent, *_ in rows if parent in descendants} - descendants:
            descendants |= more
        return [int(row[0]) for row in rows if row[0] in descendants and "lowbeam:Replica" in row[-1]]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It starts with one replica, and has two once a test has loaded it."""
    if (os.cpu_count() or 1) < 2:
        pytest.skip("two replicas need two cores")
    log = tmp_path_factory.mktemp("cluster") / "log"
    options = f"--max-replicas 2 --cpus 1 --port 0 --device cpu --context 250000 --draft off --sequences {SEQUENCES}"
    options += f" --allow-host {ALLOWED_HOST} --allow-origin {ALLOWED_ORIGIN}"
    with log.open("w") as file:
        command = [*COMMAND, LLAMA.name, *options.split()]
        process = subprocess.Popen(command, cwd=LLAMA.parent, env=ENVIRONMENT, stdout=file, stderr=file)
    try:
        until(lambda: "listening on" in log.read_text() or process.poll() is not None)
        assert (url := re.search(r"listening on (http://127\.0\.0\.1:\d+)\n", log.read_text())), log.read_text()
        yield Cluster(process, url[1])
    finally:
        process.terminate()
        assert process.wait(PATIENCE) == 0, log.read_text()


@pytest.fixture(scope="module")
def pair(cluster):
    """The cluster, once load has made it add its second replica and both are idle again."""
    with contextlib.ExitStack() as streams:
        for number in range(SEQUENCES + 1):
            # The last waits for the second replica.
            streams.enter_context(cluster.chat(user(f"Load {number}"), stream=True, **ENDLESS))
    until(lambda: list(cluster.metric("num_requests_running").values()) == [0, 0])
    return cluster


def test_answers_and_refusals_are_the_servers(cluster):
    expected = lowbeam.Model(LLAMA, device="cpu", threads=1).chat("Hello", max_tokens=8, temperature=0).text
    greedy = {"max_tokens": 8, "temperature": 0}
    assert cluster.chat(user("Hello"), **greedy).choices[0].message.content == expected
    chunks = cluster.chat(user("Hello"), stream=True, **greedy)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    with pytest.raises(openai.AuthenticationError):
        cluster.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.PermissionDeniedError, match="--allow-host"):
        cluster.chat(user("Hello"), extra_headers={"Host": "example.com"})
    with pytest.raises(openai.APIStatusError, match="over the limit of 8 MiB"):
        cluster.chat(user("x " * (4 << 20)))


def test_ollamas_lines_come_through_as_they_are_made(cluster):
    body = json.dumps({"messages": user("Hello"), "options": {"num_predict": 8, "temperature": 0}})
    address = urllib.parse.urlsplit(cluster.url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("POST", "/api/chat", body, {"x-api-key": "secret"})
        response = connection.getresponse()
        assert response.getheader("content-type") == "application/x-ndjson"
        assert response.getheader("content-length") is None
        assert json.loads(response.readline())["done"] is False


def test_metrics_check_the_host_and_the_origin_as_one_server_does(cluster):
    until(lambda: cluster.metric("num_requests_running"))
    accepted = [{"Host": "localhost:1"}, {"Host": ALLOWED_HOST}, {"Origin": cluster.url}, {"Origin": ALLOWED_ORIGIN}]
    for headers in accepted:
        status, text = cluster.get_metrics(**headers)
        assert status == 200 and "vllm:num_requests_running" in text, headers
    refused = {
        "host_not_allowed": {"Host": "rebound.example"},
        "origin_not_allowed": {"Origin": "https://other.example"},
    }
    for code, headers in refused.items():
        status, text = cluster.get_metrics(**headers)
        assert (status, json.loads(text)["error"]["code"]) == (403, code)


def test_a_conversation_stays_on_the_replica_that_has_its_prefix(pair):
    before = pair.metric("prompt_tokens_total")
    for number in range(24):
        messages = user(f"{number} is where this long conversation begins, " * 4)
        previous_prompt_tokens = 0
        for _ in range(3):
            usage = pair.chat(messages, max_tokens=1).usage
            # All of the turn before is cached, but for its last page.
            assert usage.prompt_tokens_details.cached_tokens >= previous_prompt_tokens - 32
            previous_prompt_tokens = usage.prompt_tokens
            messages += [{"role": "assistant", "content": "Go on, " * 20}, *user("More")]
    until(lambda: all(tokens > before[replica] for replica, tokens in pair.metric("prompt_tokens_total").items()))


def test_a_stored_response_is_found_on_any_replica(pair):
    def respond(**options):
        return pair.openai.responses.create(model="any", max_output_tokens=2, **options)

    first = respond(input="This is where a long conversation begins, " * 8)
    second = list(respond(input="More", previous_response_id=first.id, stream=True))[-1].response
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 32
    # These have no conversation to go by, so they are spread over the replicas.
    assert all(pair.openai.responses.retrieve(second.id).usage == second.usage for _ in range(12))
    for number in range(12):
        assert respond(input=[*user(str(number)), {"type": "item_reference", "id": first.output[0].id}]).output
    pair.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        pair.openai.responses.retrieve(first.id)


def test_the_names_of_ignored_fields_come_through(cluster):
    reply = cluster.openai.chat.completions.with_raw_response.create(
        model="any", messages=user("Hello"), max_tokens=1, extra_body={"unheard_of": 1}
    )
    assert reply.headers["lowbeam-ignored"] == "unheard_of"


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(pair):
    ending = False

    def read(start):
        try:
            with start() as stream:
                for _ in stream:
                    if ending:
                        return "alive"
        except (openai.APIError, anthropic.APIError) as error:
            return "lost" if "the replica that had this request is gone" in str(error) else repr(error)

    def running_once(condition):
        """Waits until the numbers of running requests by replica meet the condition, and returns them."""
        return until(lambda: running if condition(running := pair.metric("num_requests_running")) else None)

    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    routes = [
        lambda: pair.chat(user("a"), stream=True, **ENDLESS),
        lambda: pair.openai.responses.create(input="b", **endless),
        lambda: pair.anthropic.messages.create(messages=user("c"), max_tokens=200_000, **endless),
    ]
    with ThreadPoolExecutor(6) as pool:
        try:
            streams = [pool.submit(read, route) for route in routes * 2]
            before = running_once(lambda running: sum(running.values()) == 6)
            survivor, victim = sorted(pair.replicas())
            os.kill(victim, signal.SIGKILL)
            until(lambda: any(stream.done() for stream in streams))
            # One replica has gone from the metrics, and a new one has come.
            after = running_once(lambda running: len(running.keys() ^ before.keys()) == 2)
            assert all(pair.chat(user(f"After {number}"), max_tokens=1).choices for number in range(8))
        finally:
            ending = True
    (kept,) = before.keys() & after.keys()
    (lost,) = before.keys() - after.keys()
    assert sorted(stream.result() for stream in streams) == ["alive"] * before[kept] + ["lost"] * before[lost]
    assert survivor in pair.replicas()


@pytest.mark.parametrize(
    "options, message",
    [("--temprature 1", "--temprature"), ("--skill-folder .", "only one replica"), ("--host a.b", "another --host")],
)
def test_wrong_options_are_refused_before_ray_starts(options, message):
    ended = subprocess.run([*COMMAND, LLAMA, *options.split()], env=ENVIRONMENT, capture_output=True, text=True)
    assert ended.returncode != 0 and message in ended.stderr and "Traceback" not in ended.stderr


def test_an_address_without_a_cluster_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        test_wrong_options_are_refused_before_ray_starts(f"--address {address}", f"no Ray cluster answers at {address}")
