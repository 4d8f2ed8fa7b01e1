"""Hosts, origins, keys, limits on clients, and the drain."""

import contextlib
import json
import signal
import sys

import anthropic
import openai
import pytest
from harness import COMPLETIONS, FIXTURES, HELLO, PATIENCE, Server, events, lowbeam, until

MODEL = FIXTURES / "qwen3"
SHORT = {"prompt": "Hello", "max_tokens": 2}
ENDLESS = {"prompt": "Hello", "max_tokens": 10**9, "ignore_eos": True, "stream": True}
LONG_CONTEXT = ["--context", 1_000_000, "--cache-tokens", 1_000_000]
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")


def status(server, **headers):
    return server.request(COMPLETIONS, SHORT, headers).status


def test_a_web_page_cannot_drive_it(tiny):
    assert tiny.url.startswith("http://127.0.0.1:") and "warning" not in tiny.log
    for host in (
        "localhost",
        f"LOCALHOST:{tiny.port}",
        "[::1]:80",
        "[::1]",
        "192.0.2.1:8080",
        "host.docker.internal:8080",
    ):
        assert status(tiny, Host=host) == 200
    for host in ("rebound.example", "localhost.example", "127.0.0.1.example:80", "localhost:80@example", ""):
        assert status(tiny, Host=host) == 403
    assert status(tiny, Host="rebound.example", Origin="http://rebound.example") == 403
    for origin in ("https://page.example", "null", "http://127.0.0.1:1", f"{tiny.url}.example"):
        for method in ("POST", "OPTIONS"):
            response = tiny.request(COMPLETIONS, SHORT, {"Origin": origin}, method)
            assert (response.status, response.getheader("access-control-allow-origin")) == (403, None)
    assert status(tiny, Origin=tiny.url) == 200
    assert tiny.request("/metrics", headers={"Host": "rebound.example"}).status == 403


def test_hosts_and_origins_can_be_allowed():
    origin = "https://page.example"
    with Server(MODEL, "--allow-host", "box.example", "--allow-origin", f"{origin}/", "--api-key", "k") as server:
        asked = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        preflight = server.request(COMPLETIONS, None, asked, "OPTIONS")
        assert (preflight.status, preflight.getheader("access-control-allow-headers")) == (204, "authorization")
        headers = {"Origin": origin, "Host": "box.example:8080", "Authorization": "bearer k"}
        response = server.request(COMPLETIONS, SHORT, headers)
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, origin)
        assert status(server, **headers | {"Origin": "http://page.example"}) == 403
    with Server(MODEL, "--allow-origin", "*") as server:
        assert "warning: any web page" in server.log and status(server, Origin=origin) == 200


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_the_api_key(source, tmp_path):
    (tmp_path / "key").write_text("secret\r\n")
    args = {"flag": ["--api-key", "secret"], "file": ["--api-key-file", tmp_path / "key"], "variable": []}[source]
    with Server(MODEL, *args, key="secret", env={"LOWBEAM_API_KEY": "other" if args else "secret"}) as server:
        assert status(server, Authorization="Bearer secret") == status(server, **{"x-api-key": "secret"}) == 200
        for wrong in ("Bearer secre", "Bearer secret2", "Bearer other", "Bearer ", "secret", "Basic secret"):
            assert status(server, Authorization=wrong) == 401
        paths = {"/health": 200, "/metrics": 200, "/": 200, "/page/app.js": 200, "/v1/models": 401, "/tokenize": 401}
        assert {path: server.request(path).status for path in paths} == paths
        if source == "flag":
            ask = {"model": "any", "messages": HELLO, "max_tokens": 1}
            assert server.chat(max_tokens=1).choices and server.anthropic.messages.create(**ask).usage.output_tokens
            with pytest.raises(openai.AuthenticationError):
                server.openai.with_options(api_key="wrong").models.list()
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                server.anthropic.with_options(api_key="wrong").messages.create(**ask)
    assert "secret" not in server.log


def test_wrong_usage_and_a_taken_port(tiny):
    assert lowbeam("serve", MODEL, "--port", 0, env={"LOWBEAM_API_KEY": ""}).returncode == 2
    for wrong in (["--allow-origin", "page.example"], ["--allow-host", "a:80"], ["--sequences", 0]):
        assert lowbeam("serve", MODEL, "--port", 0, *wrong).returncode == 2
    taken = lowbeam("serve", MODEL, "--port", tiny.port)
    assert taken.returncode == 1 and "--port" in taken.stderr


def test_it_warns_when_exposed():
    with Server(MODEL, "--host", "0.0.0.0") as server:
        assert "warning: anyone who can reach" in server.log


def test_the_page_has_a_strict_policy(tiny):
    for path, kind in {"/": "text/html", "/page/app.js": "text/javascript", "/page/style.css": "text/css"}.items():
        response = tiny.request(path)
        assert response.getheader("content-type").startswith(kind)
        policy = response.getheader("content-security-policy")
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_sizes(tiny):
    # A declared length is refused before any of the body is sent.
    assert tiny.request(COMPLETIONS, b"", {"Content-Length": str(64 * 2**20 + 1)}).status == 413
    # The second text looks like base64, but is no image.
    for text in ("a " * 2**23, "a" * (2**23 + 1)):
        with pytest.raises(openai.APIStatusError, match="413.*8 MiB"):
            tiny.chat([{"role": "user", "content": text}])
    with tiny.socket() as client:
        client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        client.sendall(b"4000001\r\n" + b" " * 0x4000001)
        assert client.recv(12) == b"HTTP/1.1 413"
    assert tiny.request(COMPLETIONS, json.dumps(SHORT).encode().ljust(8 * 2**20)).status == 200
    with tiny.socket() as client:
        client.sendall(b"GET /health HTTP/1.1\r\nPadding: ".ljust(64 * 2**10, b"a"))
        assert client.recv(12) == b"HTTP/1.1 431"


def test_slow_clients_are_dropped():
    with Server(MODEL, "--client-timeout", 1, *LONG_CONTEXT) as server, contextlib.ExitStack() as stack:
        silent = stack.enter_context(server.socket())
        in_headers = stack.enter_context(server.socket())
        in_body = stack.enter_context(server.socket())
        in_headers.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
        in_body.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
        # This one never reads, and its events soon fill the sockets' buffers.
        deaf = server.send(COMPLETIONS, ENDLESS | {"n": 16, "logprobs": 20})
        stack.callback(deaf.close)
        until(lambda: server.metrics()["generation_tokens_total"])
        assert (silent.recv(1), in_headers.recv(1), in_body.recv(12)) == (b"", b"", b"HTTP/1.1 408")
        server.until_load(0)
        assert status(server) == 200


def test_connections_are_capped():
    with Server(MODEL, "--connections", 2) as server:
        with server.socket(), server.socket():
            assert "--connections" in server.json(COMPLETIONS, SHORT, 503)["error"]["message"]
        until(lambda: server.request("/health").status == 200)


@needs_signals
def test_sigterm_lets_answers_finish():
    with Server(MODEL, "--sequences", 1, "--drain", PATIENCE, *LONG_CONTEXT) as server:
        blocker = server.send(COMPLETIONS, ENDLESS)
        server.until_load(1)
        waiting = server.send(COMPLETIONS, SHORT)
        idle = server.send("/health")
        idle.getresponse().read()
        server.until_load(1, 1)
        server.process.send_signal(signal.SIGTERM)
        assert idle.sock.recv(1) == b""
        blocker.close()
        assert json.load(waiting.getresponse())["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE) == 0


@needs_signals
@pytest.mark.parametrize("drain", [0, 1000], ids=["the time is up", "a second signal"])
def test_answers_that_outlast_the_drain_get_an_error(drain):
    with Server(MODEL, "--sequences", 1, "--drain", drain, *LONG_CONTEXT) as server:
        stream = server.send(COMPLETIONS, ENDLESS).getresponse()
        waiting = server.send(COMPLETIONS, SHORT)
        server.until_load(1, 1)
        server.process.send_signal(signal.SIGINT)
        if drain:
            until(lambda: "\nstopping" in server.log)
            server.process.send_signal(signal.SIGINT)
        assert "shutting down" in events(stream.read())[-1]["error"]["message"]
        assert waiting.getresponse().status == 503
        assert server.process.wait(PATIENCE) == 0
