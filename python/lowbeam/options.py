"""The keyword arguments of `Model` and of its methods. `None` is the same as leaving one out."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict

from .errors import InvalidOptionError


class _PillowImage(Protocol):
    """Stands for `PIL.Image.Image`, so that lowbeam need not depend on Pillow."""

    def getexif(self) -> Any: ...


Image: TypeAlias = str | os.PathLike[str] | bytes | _PillowImage
"""The path, the bytes or the `data:` URL of a PNG, JPEG or WebP file; or a PIL image."""

Message: TypeAlias = Mapping[str, Any]
"""`{"role": ..., "content": ...}`. Its text is always text: nothing in it becomes a control token."""

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
"""Raw text, in which control tokens are recognised; token ids; or messages for the chat template."""


class LoadOptions(TypedDict, total=False):
    """As the command's options of the same names. Sizes are in bytes."""

    device: str | Sequence[str] | None
    layers: Sequence[int] | None
    experts_on_cpu: bool | None
    max_memory: int | Mapping[str, int] | None
    prefill_device: str | None
    threads: int | None
    cpu_isa: str | None
    wgpu_profile: str | None
    context: int | None
    cache_tokens: int | None
    cache_bits: int | None
    codec: str | None
    deterministic: bool | None
    chunk: int | None
    draft: str | os.PathLike[str] | None
    skill_memory: int | None
    mmproj: str | os.PathLike[str] | None
    no_mmproj: bool | None
    image_max_tokens: int | None
    sequences: int | None
    queue: int | None


class Options(TypedDict, total=False):
    """The settings of one answer. Those left out are the model's own; a model that has none answers greedily."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    # These two keep a prompt private in the prefix cache.
    cache_salt: str | None
    end_user: str | None
    # At most one of these three. A schema may also be a pydantic class.
    schema: Mapping[str, Any] | type | None
    regex: str | None
    grammar: str | None
    # Only with messages. The images go before the text of the last.
    images: Sequence[Image] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    template_variables: Mapping[str, Any] | None


def _to_plain(value: Any) -> Any:
    """Converts what `json` cannot write by itself: paths, pydantic classes, numpy values and other containers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"lowbeam cannot take a {type(value).__name__} here")


def _to_json(value: object) -> str:
    """Options and messages reach the native module as JSON."""
    try:
        return json.dumps(value, default=_to_plain, allow_nan=False)
    except ValueError as error:
        raise InvalidOptionError(str(error)) from None
