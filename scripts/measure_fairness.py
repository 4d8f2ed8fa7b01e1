"""Measures how much a short request is delayed by another client's long prompt, and by large schemas.

python -m scripts.measure_fairness [--binary PATH] [--long TOKENS] -- MODEL [OPTIONS OF SERVE]
"""

import argparse
import http.client
import itertools
import json
import random
import statistics
import subprocess
import threading
import time

REPETITIONS = 5
SEEDS = itertools.count()
LARGE_SCHEMA = {"type": "object", "properties": {f"field_{i}": {"type": "boolean"} for i in range(6000)}}


def send(port: int, tokens: int, new_tokens: int, **fields: object) -> http.client.HTTPConnection:
    """Sends a prompt that is in no cache, and leaves the reply unread."""
    prompt = random.Random(next(SEEDS)).choices(range(10, 300), k=tokens)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": new_tokens, **fields}))
    return connection


def seconds(port: int, tokens: int = 20, new_tokens: int = 16) -> float:
    start = time.perf_counter()
    response = send(port, tokens, new_tokens, ignore_eos=True).getresponse()
    body = response.read()
    if response.status != 200:
        raise SystemExit(body.decode())
    return time.perf_counter() - start


def seconds_beside(port: int, others: list[http.client.HTTPConnection], wait: float) -> float:
    time.sleep(wait)
    taken = seconds(port)
    for connection in others:
        connection.close()
    return taken


def measure(port: int, long: int, with_schemas: bool) -> None:
    seconds(port)
    whole = seconds(port, long, 1)
    alone = []
    beside = []
    for repetition in range(REPETITIONS):
        alone.append(seconds(port))
        # The short request arrives at a different depth each time.
        beside.append(seconds_beside(port, [send(port, long, 1)], whole * (repetition + 0.5) / (REPETITIONS + 1)))
        time.sleep(1)
    usual = statistics.median(alone)
    print(f"a prompt of {long} tokens: {whole:.2f} s; a short request: {usual:.3f} s")
    print(f"beside that prompt: {statistics.median(beside) / usual:.1f} times that, at most {max(beside) / usual:.1f}")
    if with_schemas:
        others = [send(port, 20, 1, json_schema=LARGE_SCHEMA) for _ in range(8)]
        print(f"beside 8 large schemas: {seconds_beside(port, others, 0.5) / usual:.1f} times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/lowbeam")
    parser.add_argument("--long", type=int, default=8000)
    parser.add_argument("serve", nargs="+")
    arguments = parser.parse_args()
    command = [arguments.binary, "serve", *arguments.serve, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            line = next(line for line in server.stderr if line.startswith(("listening on", "error")))
            if line.startswith("error"):
                raise SystemExit(line)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            # Random weights have no tokenizer, and so take no schema.
            measure(int(line.rsplit(":", 1)[1]), arguments.long, with_schemas="--shape" not in arguments.serve)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
