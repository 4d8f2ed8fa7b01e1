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

LOST = (RayActorError, DeploymentUnavailableError, aiohttp.ClientError)


class Ingress:
    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas

    async def __call__(self, incoming: requests.Request) -> Response:
        path = incoming.scope["raw_path"].decode("latin-1")
        if (incoming.method, path) == ("GET", "/metrics"):
            pages = await asyncio.to_thread(board.pages)
            return Response(_native.join_metrics(pages), media_type="text/plain; version=0.0.4")
        request = Request(incoming.method, path, incoming.headers.items(), await _body(incoming))
        key = await asyncio.to_thread(_native.conversation, request.body) or uuid.uuid4().hex
        parts = self._replicas.options(method_name="relay", stream=True, session_id=key).remote(request)
        try:
            reply: Reply = await anext(parts)
        except (BackPressureError, *LOST) as error:
            status, body = _native.failure_reply(path, isinstance(error, BackPressureError))
            return Response(body, status, {"retry-after": "1"}, "application/json")
        if reply.body is None:
            return StreamingResponse(_events(parts, path), reply.status, dict(reply.headers))
        return Response(reply.body, reply.status, dict(reply.headers))


async def _body(incoming: requests.Request) -> bytes:
    """Of one that is too large, just enough for the server to refuse it."""
    body = bytearray()
    async for data in incoming.stream():
        body += data
        if len(body) > _native.BODY_BYTES:
            break
    return bytes(body[: _native.BODY_BYTES + 1])


async def _events(parts: Any, path: str) -> AsyncIterator[bytes]:
    try:
        async for events in parts:
            yield events
    except LOST:
        yield _native.failure_event(path)
    finally:
        parts.cancel()
