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

# These headers describe one connection and not the message, so they are not passed on.
HOP_HEADERS = {"connection", "content-length", "date", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
# What ends an event in each type of stream.
EVENT_ENDS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}


class Request(NamedTuple):
    """A client's request, as the ingress hands it to a replica."""

    method: str
    path: str
    headers: list[tuple[str, str]]
    body: bytes


class Reply(NamedTuple):
    """The first thing that a replica sends back."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes | None
    """`None` if events follow."""


class Replica:
    def __init__(self, arguments: list[str], keys: list[str], threads: int, folder: str, store_handle: Any) -> None:
        """`arguments` are those of `lowbeam serve`, and `folder` is the one that the user started the cluster in."""
        # Relative paths then mean what they did to the user, wherever a node has that folder.
        with contextlib.suppress(OSError):
            os.chdir(folder)
        os.environ.update(_native.environment())
        _nvrtc.preload()
        # Of an option that is given twice the last counts, so the user can change the threads but not the address.
        arguments = ["--threads", str(threads), *arguments, "--host=127.0.0.1", "--port=0"]
        self._server = _native.Server(arguments, keys, functools.partial(store.call, store_handle))
        board.post_allowed_sites(board.AllowedSites(self._server.allowed_hosts, self._server.allowed_origins))
        # The event loop holds a task only weakly.
        self._metrics_task = asyncio.create_task(self._post_metrics())

    async def relay(self, request: Request) -> AsyncIterator[Reply | bytes]:
        """Yields the server's `Reply` and then, for a stream, the bytes of its events."""
        async with self._send(request) as response:
            headers = [(name, value) for name, value in response.headers.items() if name.lower() not in HOP_HEADERS]
            if not (event_end := EVENT_ENDS.get(response.content_type)):
                yield Reply(response.status, headers, await response.read())
                return
            yield Reply(response.status, headers, None)
            # Only whole events leave, so that the ingress can follow any of them with an error.
            incomplete = b""
            async for data in response.content.iter_any():
                events, separator, incomplete = (incomplete + data).rpartition(event_end)
                if separator:
                    yield events + separator

    async def _post_metrics(self) -> None:
        while True:
            # After a failure, the next period is soon enough.
            with contextlib.suppress(aiohttp.ClientError, RayError):
                async with self._send(Request("GET", "/metrics", [], b"")) as response:
                    await asyncio.to_thread(board.post_metrics, await response.text())
            await asyncio.sleep(board.PERIOD_SECONDS)

    def _send(self, request: Request) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Each request gets a connection of its own, so that closing it stops only that answer."""
        path = "/" + request.path.removeprefix("/")
        return aiohttp.request(
            request.method,
            yarl.URL.build(scheme="http", host="127.0.0.1", port=self._server.port, path=path, encoded=True),
            headers=[(name, value) for name, value in request.headers if name not in HOP_HEADERS],
            data=request.body or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(),
        )
