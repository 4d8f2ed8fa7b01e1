"""The real binary on a free loopback port, and ways to talk to it."""

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import anthropic
import openai
import pytest

ROOT = Path(__file__).resolve().parents[4]
FIXTURES = ROOT / "tests/fixtures/hf"
BINARY = os.environ.get("LOWBEAM_BINARY", str(ROOT / "target/debug/lowbeam"))
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "LOWBEAM_API_KEY"} | {
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "-1",
}
# Only a failing test waits for so many seconds.
PATIENCE = 120

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]

# Runs a test twice, with its argument `stream` false and true.
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def skip_unless_ci(reason):
    """Skips a test that lacks something which `.ci/run` installs or builds. With `CI=true` it fails instead."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and with CI=true this test may not be skipped")
    pytest.skip(reason)


def lowbeam(*args, env=None):
    """Runs the command to its end."""
    command = [BINARY, *map(str, args)]
    return subprocess.run(command, env=ENVIRONMENT | (env or {}), capture_output=True, text=True, timeout=PATIENCE)


def until(condition):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def events(body):
    """The JSON of each event in a stream."""
    payloads = [line.removeprefix("data: ") for line in body.decode().split("\n") if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


class Server:
    """`lowbeam serve` with these arguments. It is ready once this is made, and is killed at the end of a `with` block.

    `key` is the API key of the official clients. `log` collects the server's stderr, unless `reads_log` is false.
    """

    def __init__(self, *args, key="unused", env=None, reads_log=True):
        # It gets one thread, since other tests share the cores.
        command = [BINARY, "serve", *map(str, args), "--port", "0", "--device", "cpu", "--threads", "1"]
        self.process = subprocess.Popen(command, env=ENVIRONMENT | (env or {}), stderr=subprocess.PIPE, text=True)
        self.log = ""
        while not (line := self.process.stderr.readline()).startswith("listening on "):
            assert line, self.log
            self.log += line
        self.reader = threading.Thread(target=self._read_log)
        if reads_log:
            self.reader.start()
        self.url = line.split()[-1]
        self.port = int(self.url.rsplit(":", 1)[1])
        # Strict validation checks each reply against the clients' own types.
        self.client_options = {
            "api_key": key,
            "max_retries": 0,
            "timeout": PATIENCE,
            "_strict_response_validation": True,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        if self.reader.ident:
            self.reader.join()
        self.process.stderr.close()
        assert "panicked" not in self.log

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **self.client_options)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self.client_options)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection with the reply unread."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def request(self, *args, **options):
        """The response, with its whole body as `data`."""
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            response.data = response.read()
            return response

    def json(self, path, body=None, status=200):
        """The JSON of a response, which must have this status."""
        response = self.request(path, body)
        assert response.status == status, response.data
        return json.loads(response.data)

    def ignored(self, path, body):
        """The fields that the server says it ignored in a request, which must succeed."""
        response = self.request(path, body)
        assert response.status == 200, response.data
        return set(filter(None, response.getheader("lowbeam-ignored", "").split(", ")))

    def metrics(self):
        """The metrics by name, without `vllm:` or `lowbeam:`. Of a histogram's buckets, the last counts."""
        values = {}
        for line in self.request("/metrics").data.decode().splitlines():
            if not line.startswith("#"):
                name = line.split("{")[0].split(":")[1]
                values[name] = float(line.rsplit(" ", 1)[1])
        return values

    def until_load(self, running, waiting=0):
        """Waits until exactly so many generations run and wait, and returns the metrics of that moment."""

        def reached():
            metrics = self.metrics()
            if metrics["num_requests_running"] == running and metrics["num_requests_waiting"] == waiting:
                return metrics
            return None

        return until(reached)
