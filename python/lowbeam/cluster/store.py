"""The stored responses and threads of all replicas. A conversation's next turn may reach any of them."""

import logging
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from .. import _native

TIMEOUT_SECONDS = 10


class Store:
    """A Ray actor that holds the records."""

    def __init__(self) -> None:
        self._records = _native.Records()

    async def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self._records, method)(*arguments)


def call(store: Any, method: str, *arguments: Any) -> Any:
    """Calls a method of the records through Ray's handle of the `Store`, and blocks until it has the result.

    The Rust server's own threads call this. A store that cannot be reached is treated as empty.
    """
    try:
        return store.remote(method, *arguments).result(timeout_s=TIMEOUT_SECONDS)
    except (RayError, RayServeException, TimeoutError) as error:
        logging.getLogger("ray.serve").error("the store of responses did not answer: %s", type(error).__name__)
        return None
