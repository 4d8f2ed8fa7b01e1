"""Loads the NVRTC, NVIDIA's run-time compiler, that the `cuda` extra installs."""

import ctypes
import functools
import importlib.util
from pathlib import Path

# The libraries within the `nvidia` package, on Linux and on Windows.
PATTERNS = ["*/lib/libnvrtc.so.*", "*/lib/libnvrtc-builtins.so.*", "*/bin/**/nvrtc*64_*[0-9].dll"]


@functools.cache
def preload() -> list[ctypes.CDLL]:
    """Once the libraries are loaded, Rust finds them by name, even in an environment that was never activated."""
    package = importlib.util.find_spec("nvidia")
    if package is None:
        return []
    libraries = []
    for folder in package.submodule_search_locations or []:
        for pattern in PATTERNS:
            libraries += [ctypes.CDLL(str(file)) for file in Path(folder).glob(pattern)]
    return libraries
