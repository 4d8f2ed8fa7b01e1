"""An answer as it is made."""

import contextlib
import json
from collections.abc import Generator, Iterator
from typing import Any, Self

from . import _native, _wakeups
from .answer import Answer, ToolCall


class Stream:
    """Pieces of text, for `for` and for `async for`. `await` or `result()` gives the whole answer.

    The model works on it whether or not it is read. `close()`, the end of a `with` block, an exception while waiting,
    or dropping it stops that work within a step. Read it from one thread or task at a time.
    """

    def __init__(self, generation: _native.Generation) -> None:
        self._generation = generation
        self.answer = Answer()
        """The answer as far as it has been read."""

    def result(self) -> Answer:
        """Waits for the rest of the answer, and returns all of it."""
        for _ in self:
            pass
        return self.answer

    def close(self) -> None:
        """Stops the work. Any thread may call this. A reader then finds the end, with `finish` as `cancelled`."""
        self._generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        with self._closing_on_error():
            while self.answer.finish is None:
                if text := self._add_event(self._generation.next()):
                    return text
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        with self._closing_on_error():
            while self.answer.finish is None:
                if text := self._add_event(await _wakeups.next_event(self._generation)):
                    return text
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Answer]:
        async def result() -> Answer:
            async for _ in self:
                pass
            return self.answer

        return result().__await__()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _add_event(self, event: str) -> str:
        """Adds one of the native module's JSON events to the answer, and returns its text, which may be empty."""
        answer = self.answer
        match json.loads(event):
            case ["text", str(text)]:
                answer.text += text
                return text
            case ["token", token, logprob, top]:
                answer.tokens.append(token)
                if logprob is not None:
                    answer.logprobs.append(logprob)
                    answer.top_logprobs.append(dict(top))
            case ["reasoning", text]:
                answer.reasoning += text
            case ["call", name]:
                answer.tool_calls.append(ToolCall(name))
            case ["arguments", text]:
                answer.tool_calls[-1].arguments += text
            case ["end", finish, prompt_tokens, cached_tokens]:
                answer.finish = finish
                answer.prompt_tokens = prompt_tokens
                answer.cached_tokens = cached_tokens
        return ""
