"""One thread that passes the native module's wake-ups on to event loops."""

import asyncio
import contextlib
import functools
import threading

from . import _native

_waiting: dict[int, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}


def _relay() -> None:
    while True:
        for loop, event in filter(None, map(_waiting.get, _native.woken())):
            # Its loop may have closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(event.set)


@functools.cache
def _start() -> None:
    threading.Thread(target=_relay, name="lowbeam-wakeups", daemon=True).start()


async def next_event(generation: _native.Generation) -> str:
    _start()
    woken = asyncio.Event()
    _waiting[id(woken)] = asyncio.get_running_loop(), woken
    try:
        while (event := generation.poll(id(woken))) is None:
            await woken.wait()
            woken.clear()
        return event
    finally:
        del _waiting[id(woken)]
