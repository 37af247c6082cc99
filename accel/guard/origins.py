"""Tells the platform's code, which the guard trusts, from a model's, which it follows.

The platform is the standard library and the packages in `_PLATFORM`.
"""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
from pathlib import Path
from types import FunctionType

# Their code is left out of keys, so that a work folder serves under other versions of them.
_PLATFORM = frozenset({"accel", "numpy", "sympy", "torch", "typing_extensions"})
_MODEL_LIBRARIES = frozenset({"diffusers", "peft", "transformers"})


def package_of(value: object) -> str:
    """The top-level package of a class or function."""
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


@functools.cache
def is_standard(module_name: str) -> bool:
    """A user's own `sched.py` hides the standard library's, so the name alone does not tell."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return False
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    folder = file.parents[1] if file.name == "__init__.py" else file.parent
    return file.suffix != ".py" or folder.resolve() == Path(sysconfig.get_path("stdlib")).resolve()


@functools.cache
def is_platform(module_name: str) -> bool:
    is_generated = module_name.startswith("namedtuple_")
    return module_name.partition(".")[0] in _PLATFORM or is_generated or is_standard(module_name)


def is_library(module_name: str) -> bool:
    """The platform, or one of the libraries of models that accel is written for."""
    return is_platform(module_name) or module_name.partition(".")[0] in _MODEL_LIBRARIES


def wrapper_from(decorator: str, function: object) -> FunctionType | None:
    """The wrapper that the named decorator has put round a function, if it has."""
    while inspect.isfunction(function):
        if function.__code__.co_qualname.startswith(f"{decorator}."):
            return function
        function = getattr(function, "__wrapped__", None)
    return None
