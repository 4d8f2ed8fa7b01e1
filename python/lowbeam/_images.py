"""Brings the images of messages into the one form that the native module reads: a part with a `data:` URL."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native
from .errors import InvalidInputError
from .options import Image, Message


def with_inline_images(messages: Sequence[Message], images: Iterable[Image] | None) -> Sequence[Message]:
    """Copies the messages with their images read. `images` go into the last."""
    if not isinstance(messages, Sequence):
        # The native module says what is wrong with these.
        return messages
    inlined = [_inline_message(message) for message in messages]
    if images is not None and inlined:
        inlined[-1] = _inline_message({**inlined[-1], "images": images})
    return inlined


def _inline_message(message: Any) -> Any:
    """A message may have parts as transformers does, or a list of `images` as Ollama does, which go before its text."""
    if not isinstance(message, Mapping):
        return message
    inlined = dict(message)
    content = inlined.get("content") or ""
    if isinstance(content, Sequence) and not isinstance(content, str):
        content = inlined["content"] = [_inline_part(part) for part in content]
    images = inlined.pop("images", None)
    if images is None:
        return inlined
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise TypeError(f"images must be a list, not {type(images).__name__}")
    if parts := [_image_part(image) for image in images]:
        inlined["content"] = parts + (content if isinstance(content, list) else [{"type": "text", "text": content}])
    return inlined


def _inline_part(part: Any) -> Any:
    if not isinstance(part, Mapping) or part.get("type") != "image":
        return part
    for key in ("image", "path"):
        if key in part:
            return _image_part(part[key])
    if "url" in part:
        return _url_part(part["url"])
    raise InvalidInputError('a part of the type "image" needs its "image": a path, bytes or a PIL image')


def _image_part(image: Image) -> Mapping[str, Any]:
    # The native module refuses any URL but a `data:` one.
    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return _url_part(image)
    return _url_part("data:;base64," + base64.b64encode(_file_bytes(image)).decode())


def _url_part(url: str) -> Mapping[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _file_bytes(image: Any) -> bytes:
    """Of a file that is too large, this reads just enough for the native module to refuse it."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            return file.read(_native.IMAGE_BYTES + 1)
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is a path, the bytes of a file or a PIL image; not {type(image).__name__}")

    from PIL import ImageOps

    png = io.BytesIO()
    upright = ImageOps.exif_transpose(image)
    upright.convert("RGBA" if upright.has_transparency_data else "RGB").save(png, "PNG", compress_level=1)
    return png.getvalue()
