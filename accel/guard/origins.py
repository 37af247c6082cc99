"""Tells installed libraries' code, which a version names, from the user's, which may change."""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path

# Their code is left out of keys, so that a work folder serves under other versions of them.
_PLATFORM = frozenset({"torch", *sys.stdlib_module_names})
# Libraries even when they are installed from a checkout.
_MODEL_LIBRARIES = frozenset({"accel", "diffusers", "peft", "transformers"})


def package_of(value: object) -> str:
    """The top-level package of a class or function."""
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


def is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def is_platform(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PLATFORM


@functools.cache
def is_library(module_name: str) -> bool:
    if is_platform(module_name) or module_name.partition(".")[0] in _MODEL_LIBRARIES:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@functools.cache
def release(module_name: str) -> str:
    """Name the code of a library's module, the same under every version of Python."""
    if is_platform(module_name):
        return ""
    package = sys.modules.get(module_name.partition(".")[0])
    file = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    source = hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""
    return f"{getattr(package, '__version__', '')} {source}"
