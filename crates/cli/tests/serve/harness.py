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

ROOT = Path(__file__).resolve().parents[4]
FIXTURES = ROOT / "tests/fixtures/hf"
BINARY = os.environ.get("LOWBEAM_BINARY", str(ROOT / "target/debug/lowbeam"))
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "LOWBEAM_API_KEY"} | {
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "-1",
}
# Only a failing test waits for so many seconds.
PATIENCE = 120

HELLO = [{"role": "user", "content": "Hello"}]


def lowbeam(*args, env=None):
    command = [BINARY, *map(str, args)]
    return subprocess.run(command, env=ENVIRONMENT | (env or {}), capture_output=True, text=True, timeout=PATIENCE)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def events(body):
    """The JSON of each event in a stream."""
    lines = body.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


class Server:
    def __init__(self, *args, key="unused", env=None, reads_log=True):
        # One thread, since other tests share the cores.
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
        self.options = {"api_key": key, "max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}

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
        return openai.OpenAI(base_url=f"{self.url}/v1", **self.options)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self.options)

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
        response = self.request(path, body)
        assert response.status == status, response.data
        return json.loads(response.data)

    def ignored(self, path, body):
        """The names in the header of a request that must succeed."""
        response = self.request(path, body)
        assert response.status == 200, response.data
        return set(filter(None, response.getheader("lowbeam-ignored", "").split(", ")))

    def metrics(self):
        lines = [line for line in self.request("/metrics").data.decode().splitlines() if not line.startswith("#")]
        return {line.split("{")[0].split(":")[1]: float(line.rsplit(" ", 1)[1]) for line in lines}

    def until_load(self, running, waiting=0):
        def reached():
            now = self.metrics()
            return (now["num_requests_running"], now["num_requests_waiting"]) == (running, waiting) and now

        return until(reached)
