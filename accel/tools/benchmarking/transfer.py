"""Copies a model to another process, with the settings of PyTorch that bear on its speed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pkgutil
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from accel.errors import AccelError, summarise
from accel.model.components import find_components
from accel.store import Store
from accel.tools.benchmarking.cases import Case

Vary = Callable[[Mapping[str, Any], int], Mapping[str, Any]]
# PyTorch has an older and a newer name for TF32, and refuses to read one that is out of date.
_BACKEND_FLAGS = (
    *("cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "cuda.matmul.allow_tf32"),
    *("cudnn.conv.fp32_precision", "cuda.matmul.fp32_precision"),
)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle takes along the classes and hooks that a script or a notebook defines.

    It would also copy the globals of a library's nested function, such as the hooks that
    transformers leaves on a model. Those must stay the library's own, so they go by name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._names: dict[int, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if (original := _under_torch_compile(value)) is not None:
            return getitem, ([original], 0)  # Or the baseline would not be eager.
        if isinstance(value, types.FunctionType):
            home, namespace = value.__globals__.get("__name__", ""), value.__globals__
            if "<locals>" in value.__qualname__ and _is_installed(home):
                used = namespace.keys() & value.__code__.co_names
                self._names |= {id(namespace[name]): f"{home}:{name}" for name in used}
        elif id(value) in self._names and not isinstance(value, type):
            return pkgutil.resolve_name, (self._names[id(value)],)
        return super().reducer_override(value)


def _is_installed(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in sys.stdlib_module_names or package in _installed_packages()


_installed_packages = functools.cache(metadata.packages_distributions)


def _under_torch_compile(value: Any) -> Any:
    """The module or function that `torch.compile` was given, if `value` is what it returned."""
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return None
    if isinstance(value, dynamo.OptimizedModule):
        return value._orig_mod
    is_wrapper = isinstance(value, types.FunctionType) and value.__globals__ is vars(dynamo)
    if is_wrapper and not hasattr(value, "_torchdynamo_disable"):
        return getattr(value, "_torchdynamo_orig_callable", None)
    return None


_PICKLE: Any = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler)


@dataclass(frozen=True)
class SavedModel:
    descriptor: int  # Of a file without a name, so that no crash can leave it behind.
    weight_bytes: int
    device: torch.device
    work_dir: Path
    threads: int
    autocast: torch.dtype | None
    backend_flags: Mapping[str, object]

    def load(self) -> tuple[Any, list[Mapping[str, Any]], Vary | None]:
        """Return the uncompiled model, the examples and `vary`. One process may read at a time."""
        torch.set_num_threads(self.threads)
        if self.autocast:
            torch.set_autocast_enabled(self.device.type, True)
            torch.set_autocast_dtype(self.device.type, self.autocast)
        for path, value in self.backend_flags.items():
            owner, _, name = path.rpartition(".")
            setattr(attrgetter(owner)(torch.backends), name, value)
        with open(self.descriptor, "rb") as file:
            file.seek(0)
            model, reload, examples, vary = torch.load(file, weights_only=False)
        return reload() if reload else model, examples, vary


@contextlib.contextmanager
def save(
    model: Any,
    cases: Sequence[Case],
    device: torch.device,
    store: Store,
    vary: Vary | None = None,
    reload: Callable[[], Any] | None = None,
) -> Iterator[SavedModel]:
    backend_flags = {}
    for path in _BACKEND_FLAGS if device.type == "cuda" else ():
        with contextlib.suppress(AttributeError, RuntimeError):
            backend_flags[path] = attrgetter(path)(torch.backends)
    casts = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if casts else None
    modules = find_components(model).values()
    weights = set(itertools.chain.from_iterable(module.parameters() for module in modules))
    size, threads = sum(weight.nbytes for weight in weights), torch.get_num_threads()

    content = None if reload else model, reload, [case.example for case in cases], vary
    # The system's temporary folder may be in memory.
    with tempfile.TemporaryFile(dir=store.work_dir) as file:
        try:
            torch.save(content, file, pickle_module=_PICKLE)
            file.flush()
        except Exception as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError):
                raise AccelError(store.cannot_write(cause)) from error
            raise AccelError(
                f"The model or the example cannot be copied to another process "
                f"({summarise(error)}). Take that object off it while it is measured."
            ) from error
        yield SavedModel(
            file.fileno(), size, device, store.work_dir, threads, autocast, backend_flags
        )
