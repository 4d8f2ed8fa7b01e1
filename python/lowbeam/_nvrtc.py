"""The NVRTC of the `cuda` extra."""

import ctypes
import functools
import importlib.util
from pathlib import Path

PATTERNS = ["*/lib/libnvrtc.so.*", "*/lib/libnvrtc-builtins.so.*", "*/bin/**/nvrtc*64_*[0-9].dll"]


@functools.cache
def preload() -> list[ctypes.CDLL]:
    """Once loaded, it is found by its name, also from an environment that was never activated."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or [] if package else []
    return [ctypes.CDLL(str(file)) for folder in folders for pattern in PATTERNS for file in Path(folder).glob(pattern)]
