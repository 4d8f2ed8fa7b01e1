"""Lets asyncio wait for a generation. One thread passes the native module's wake-ups on to the event loops."""

import asyncio
import contextlib
import functools
import threading

from . import _native

# The tasks that are waiting, by the key under which each polls.
_waiting: dict[int, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}


def _relay() -> None:
    while True:
        for key in _native.woken_keys():
            waiter = _waiting.get(key)
            if waiter is None:
                continue
            loop, woken = waiter
            # Its loop may have closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.set)


@functools.cache
def _start_relay() -> None:
    """Only the first call has any effect."""
    threading.Thread(target=_relay, name="lowbeam-wakeups", daemon=True).start()


async def next_event(generation: _native.Generation) -> str:
    """Waits for the generation's next event, as JSON."""
    _start_relay()
    woken = asyncio.Event()
    key = id(woken)
    _waiting[key] = (asyncio.get_running_loop(), woken)
    try:
        while (event := generation.poll(key)) is None:
            await woken.wait()
            woken.clear()
        return event
    finally:
        del _waiting[key]
