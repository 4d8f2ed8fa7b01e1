"""A Ray actor that holds the Rust server, and passes requests to it unread."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
import yarl
from ray.exceptions import RayError

from .. import _native, _nvrtc
from . import board, store

# These describe one connection, not the message.
HOP_HEADERS = {"connection", "content-length", "date", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}


class Request(NamedTuple):
    method: str
    path: str
    headers: list[tuple[str, str]]
    body: bytes


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes | None
    """`None` if events follow."""


class Replica:
    def __init__(self, arguments: list[str], keys: list[str], threads: int, folder: str, records: Any) -> None:
        # Relative paths then mean what they did to the user, wherever a node has that folder.
        with contextlib.suppress(OSError):
            os.chdir(folder)
        os.environ.update(_native.environment())
        _nvrtc.preload()
        arguments = ["--threads", str(threads), *arguments, "--host=127.0.0.1", "--port=0"]
        self._server = _native.Server(arguments, keys, functools.partial(store.call, records))
        self._posting = asyncio.create_task(self._post_metrics())

    async def relay(self, request: Request) -> AsyncIterator[Reply | bytes]:
        async with self._send(request) as response:
            headers = [(name, value) for name, value in response.headers.items() if name.lower() not in HOP_HEADERS]
            if response.content_type != "text/event-stream":
                yield Reply(response.status, headers, await response.read())
                return
            yield Reply(response.status, headers, None)
            # Only whole events leave, so that the ingress can follow any of them with an error.
            rest = b""
            async for data in response.content.iter_any():
                events, end, rest = (rest + data).rpartition(b"\n\n")
                if end:
                    yield events + end

    async def _post_metrics(self) -> None:
        while True:
            # The next turn may do better.
            with contextlib.suppress(aiohttp.ClientError, RayError):
                async with self._send(Request("GET", "/metrics", [], b"")) as response:
                    await asyncio.to_thread(board.post, await response.text())
            await asyncio.sleep(board.PERIOD_SECONDS)

    def _send(self, request: Request) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """On a connection of its own, whose end stops the answer."""
        path = "/" + request.path.removeprefix("/")
        return aiohttp.request(
            request.method,
            yarl.URL.build(scheme="http", host="127.0.0.1", port=self._server.port, path=path, encoded=True),
            headers=[(name, value) for name, value in request.headers if name not in HOP_HEADERS],
            data=request.body or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(),
        )
