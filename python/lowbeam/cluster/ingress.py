"""A Ray actor that sends each request to its conversation's replica, and answers for a replica that is lost."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette import requests
from starlette.responses import Response, StreamingResponse

from .. import _native
from . import board
from .replica import Reply, Request

# These mean that the replica, or the server within it, is gone.
REPLICA_LOST = (RayActorError, DeploymentUnavailableError, aiohttp.ClientError)
RETRY_SOON = {"retry-after": "1"}


class Ingress:
    def __init__(self, replicas: Any) -> None:
        """`replicas` is Ray's handle of the `Replica` deployment."""
        self._replicas = replicas

    async def __call__(self, incoming: requests.Request) -> Response:
        path = incoming.scope["raw_path"].decode("latin-1")
        if incoming.method == "GET" and path == "/metrics":
            return await asyncio.to_thread(_metrics, incoming.headers.get("host"), incoming.headers.get("origin"))
        return await self._forward(Request(incoming.method, path, incoming.headers.items(), await _read_body(incoming)))

    async def _forward(self, request: Request) -> Response:
        # Ray's router hashes the session id to choose the replica. A random one spreads requests that have no key.
        session_id = await asyncio.to_thread(_native.affinity_key, request.body) or uuid.uuid4().hex
        parts = self._replicas.options(method_name="relay", stream=True, session_id=session_id).remote(request)
        try:
            reply: Reply = await anext(parts)
        except BackPressureError:
            return _refuse(_native.queue_full_refusal(request.path), RETRY_SOON)
        except REPLICA_LOST:
            return _refuse(_native.replica_lost_refusal(request.path), RETRY_SOON)
        if reply.body is None:
            return StreamingResponse(_relay_events(parts, request.path), reply.status, dict(reply.headers))
        return Response(reply.body, reply.status, dict(reply.headers))


def _metrics(host: str | None, origin: str | None) -> Response:
    """No replica sees this request, so its `Host` and `Origin` are checked here. As on one server, it needs no key."""
    allowed = board.allowed_sites()
    if refusal := _native.site_refusal(allowed.hosts, allowed.origins, "/metrics", host, origin):
        return _refuse(refusal)
    return Response(_native.join_metrics(board.metrics_pages()), media_type="text/plain; version=0.0.4")


def _refuse(refusal: _native.Refusal, headers: dict[str, str] | None = None) -> Response:
    return Response(refusal.body, refusal.status, headers, "application/json")


async def _read_body(incoming: requests.Request) -> bytes:
    """Of a body that is too large, this reads just enough for the server to refuse it."""
    body = bytearray()
    async for data in incoming.stream():
        body += data
        if len(body) > _native.BODY_BYTES:
            break
    return bytes(body[: _native.BODY_BYTES + 1])


async def _relay_events(parts: Any, path: str) -> AsyncIterator[bytes]:
    """Passes on the rest of a replica's stream. If the client hangs up, the replica's work is cancelled."""
    try:
        async for events in parts:
            yield events
    except REPLICA_LOST:
        yield _native.replica_lost_event(path)
    finally:
        parts.cancel()
