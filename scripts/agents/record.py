"""Keeps the shape of a client's requests for the tests to replay, with filler in place of its text."""

import contextlib
import http.client
import json
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from .clients import FILE, QUESTION
from .model import REASONING, SECRET

FILLER = "Filler text."
# The keys whose strings give a request its shape. All others are prose, or tell of the machine.
STRUCTURAL = {"type", "role", "name", "namespace", "model", "id", "call_id", "tool_use_id", "tool_call_id", "effort"}
STRUCTURAL |= {"enum", "const", "required", "format", "pattern", "$ref", "$schema", "include", "tool_choice", "syntax"}
STRUCTURAL |= {"display", "summary", "keep", "verbosity", "status", "previous_message_id", "reasoning_effort"}


def with_filler(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: with_filler(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_filler(item, key) for item in value]
    if not isinstance(value, str) or key in STRUCTURAL or value in ("", QUESTION, REASONING):
        return value
    is_call = len(value) < 100 and (FILE in value or "Oslo" in value)
    if SECRET in value:
        return SECRET
    return value if is_call or re.fullmatch(r"x-anthropic-billing-header:[^\n]*", value) else FILLER


@contextlib.contextmanager
def recording(url: str, requests: list[dict[str, Any]]) -> Iterator[str]:
    """The URL of a relay on loopback, which adds each request for the model to the list."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            requests.append({"route": self.path, "body": with_filler(json.loads(body))})
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
                connection.request("POST", self.path, body, dict(self.headers))
                response = connection.getresponse()
                self.send_response(response.status)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                self.wfile.write(response.read())

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_port}"
        relay.shutdown()
