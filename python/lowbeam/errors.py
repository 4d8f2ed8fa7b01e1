"""The exceptions. Each one's message names the cause and, where there is one, the remedy."""


class LowbeamError(Exception):
    """The base of all of lowbeam's errors."""


class NotFoundError(LowbeamError, FileNotFoundError):
    """The source is no existing path, no hub name and no model in Ollama's store."""


class DownloadError(LowbeamError, OSError):
    """The hub could not be reached or refused, or its cache could not be used."""


class ModelError(LowbeamError):
    """The model is damaged, unsupported or too large for the memory, or lacks a part that the call needs."""


class DeviceError(LowbeamError):
    """The device is missing, or failed in a step."""


class OutOfMemoryError(DeviceError):
    """The device has too little free memory for this answer, even with no other beside it."""


class InvalidOptionError(LowbeamError, ValueError):
    """An option is out of its range."""


class InvalidInputError(LowbeamError, ValueError):
    """The prompt, the messages or the schema cannot be used."""


class ContextExceededError(InvalidInputError):
    """The prompt is longer than the context."""


class BusyError(LowbeamError):
    """The batch and the queue are full."""


class LoadWarning(UserWarning):
    """Loading passed over a GPU, left a part out, or changed a codec or the context."""


def _make(kind: str, message: str) -> Exception:
    """The native module calls this with the name of a Rust `ErrorKind`: `Busy` gives a `BusyError`."""
    error: Exception = globals().get(f"{kind}Error", LowbeamError)(message)
    return error
