"""Runs low-bit language models from CMF, GGUF and Hugging Face files. Start at `Model`."""

from . import _native
from .answer import Answer, Finish, ToolCall
from .errors import (
    BusyError,
    ContextExceededError,
    DeviceError,
    DownloadError,
    InvalidInputError,
    InvalidOptionError,
    LoadWarning,
    LowbeamError,
    ModelError,
    NotFoundError,
    OutOfMemoryError,
)
from .model import Model
from .options import Image, LoadOptions, Message, Options, Prompt
from .stream import Stream

__version__: str = _native.VERSION

__all__ = [
    "Answer",
    "BusyError",
    "ContextExceededError",
    "DeviceError",
    "DownloadError",
    "Finish",
    "Image",
    "InvalidInputError",
    "InvalidOptionError",
    "LoadOptions",
    "LoadWarning",
    "LowbeamError",
    "Message",
    "Model",
    "ModelError",
    "NotFoundError",
    "OutOfMemoryError",
    "Options",
    "Prompt",
    "Stream",
    "ToolCall",
]
