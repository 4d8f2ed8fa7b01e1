"""A model loaded on a device."""

import collections
import copy
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from . import _native, _nvrtc
from ._images import with_inline_images
from .answer import Answer
from .errors import BusyError, InvalidInputError, LoadWarning, LowbeamError
from .options import LoadOptions, Message, Options, Prompt, _to_json
from .stream import Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Model:
    """A `.cmf` or `.gguf` file, a Hugging Face folder, a hub name (`owner/name:Q4_K_M`), or `ollama:NAME:TAG`.

    Any number of threads and tasks may use it, and all their answers are made in one batch.
    """

    device: str
    """The devices and their kernels, in words."""
    task: str
    """What it is for: `generate`, `embed` or `rerank`."""
    takes_images: bool
    """Whether its messages may have images."""
    dimensions: int | None
    """The numbers in an embedding, if it makes those."""
    context: int
    """The most tokens in a prompt and its answer, or in a text to embed."""
    vocabulary: int
    """The number of token ids."""
    notes: list[str]
    """What loading left out or changed. Each is also a `LoadWarning`."""
    skills: list[str]
    """The names of the skills in the model's own file."""

    def __init__(self, source: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> None:
        _nvrtc.preload()
        self.notes = []
        self._pid = os.getpid()
        self._adopt(_native.Model(source, _to_json(options)))

    def __repr__(self) -> str:
        return f"<lowbeam.Model on {self.device}>"

    def skill(self, source: str | os.PathLike[str]) -> Self:
        """This model with one of its `skills`, a CMF skill file or a LoRA. Both share weights, KV cache and batch."""
        skilled = copy.copy(self)
        skilled._adopt(self._native_model.skill(source))
        return skilled

    def chat(self, messages: str | Sequence[Message], **options: Unpack[Options]) -> Answer:
        """Answers the last message, through the chat template. A text is one message from the user."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._reply(messages, options).result()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Answer:
        """Continues raw text or token ids, or answers messages."""
        return self.stream(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Starts what `generate` does, and returns at once, or as soon as any images are encoded."""
        if not isinstance(prompt, str) and any(isinstance(item, Mapping) for item in prompt):
            return self._reply(cast(Sequence[Message], prompt), options)
        if options.pop("images", None):
            raise InvalidInputError("a raw prompt can have no images; give messages, or use chat")
        return Stream(self._native_model.complete(self._token_ids(prompt), _to_json(options)))

    def batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Answer]:
        """`generate` for any number of prompts, as many at once as the model takes. An error stops them all."""
        if isinstance(prompts, str):
            raise InvalidInputError("batch takes a list of prompts; use generate for one")
        answers: list[Answer] = []
        running: collections.deque[Stream] = collections.deque()
        try:
            for prompt in prompts:
                while True:
                    try:
                        running.append(self.stream(prompt, **options))
                        break
                    except BusyError:
                        if not running:
                            raise
                    # The queue is full, so the oldest answer must end before this prompt is tried again.
                    answers.append(running.popleft().result())
            return answers + [stream.result() for stream in running]
        finally:
            for stream in running:
                stream.close()

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> "NDArray[np.float32]":
        """A row for each text, or the one vector of a `str`. What is left out is as the model's files say."""
        import numpy as np

        options = {"prompt_name": prompt_name, "prompt": prompt, "truncate": truncate}
        options_json = _to_json({**options, "dimensions": dimensions, "normalize": normalize})
        numbers = self._native_model.embed([texts] if isinstance(texts, str) else list(texts), options_json)
        vectors = np.frombuffer(numbers, np.float32)
        return vectors if isinstance(texts, str) else vectors.reshape(-1, dimensions or self.dimensions or 1)

    def rerank(
        self, query: str, documents: Iterable[str], *, prompt: str | None = None, truncate: bool = False
    ) -> "NDArray[np.float32]":
        """A score for each document, in their order. The greatest answers the query best."""
        import numpy as np

        if isinstance(documents, str):
            raise InvalidInputError("rerank takes a list of documents")
        options_json = _to_json({"prompt": prompt, "truncate": truncate})
        return np.frombuffer(self._native_model.rerank(query, list(documents), options_json), np.float32)

    def logits(self, prompt: str | Sequence[int], first: int = 0) -> "NDArray[np.float32]":
        """A row of logits for each position from `first` on. A negative one counts from the end."""
        # The command shares this package, and starts faster without numpy.
        import numpy as np

        ids = self._token_ids(prompt)
        if ids and not -len(ids) <= first < len(ids):
            raise InvalidInputError(f"a prompt of {len(ids)} tokens has no position {first}")
        start = first % max(len(ids), 1)
        return np.frombuffer(self._native_model.logits(ids, start), np.float32).reshape(len(ids) - start, -1)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a raw prompt: with BOS if the model wants it, and with control tokens recognised."""
        return self._native_model.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these token ids."""
        return self._native_model.decode(self._token_ids(ids))

    @property
    def _native_model(self) -> _native.Model:
        """The loaded model, after a check that this is still the process that loaded it."""
        if os.getpid() != self._pid:
            raise LowbeamError("a model's threads do not survive a fork; start processes by `spawn`, and load it there")
        return self._loaded

    def _reply(self, messages: Sequence[Message], options: Options) -> Stream:
        messages = with_inline_images(messages, options.pop("images", None))
        return Stream(self._native_model.reply(_to_json(messages), _to_json(options)))

    def _adopt(self, loaded: _native.Model) -> None:
        """Makes `loaded` this object's model, and warns of those of its notes that are new."""
        earlier_notes = self.notes
        self._loaded = loaded
        self.device = loaded.device
        self.task = loaded.task
        self.takes_images = loaded.takes_images
        self.dimensions = loaded.dimensions
        self.context = loaded.context
        self.vocabulary = loaded.vocabulary
        self.notes = loaded.notes
        self.skills = loaded.skills
        for note in self.notes:
            if note not in earlier_notes:
                warnings.warn(note, LoadWarning, stacklevel=3)

    def _token_ids(self, prompt: Any) -> list[int]:
        """Tokenizes a text, or checks a sequence of ids."""
        if isinstance(prompt, str):
            return self.tokenize(prompt)
        if isinstance(prompt, bytes | bytearray | Mapping):
            raise TypeError(f"a prompt is a str, or a list of token ids or of messages; not {type(prompt).__name__}")
        ids = [operator.index(token) for token in prompt]
        for token in ids:
            if not 0 <= token < self.vocabulary:
                raise InvalidInputError(f"token id {token} is outside the vocabulary of {self.vocabulary}")
        return ids
