"""The calls that reach outside a trace, which must be stopped before they run."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn

from accel.capture.bytecode import Line
from accel.errors import UnsupportedError
from accel.guard import ambient, origins
from accel.guard.state import NATIVE_CALLABLES

_RANDOM = "it draws random numbers or sets a seed"
_LOCKS = "it uses a lock without `with`"  # A trace that stops would never release it.
# By module, for functions that are written in C.
_IMPURE = {
    **dict.fromkeys(["_random", "numpy.random"], _RANDOM),
    "time": "it reads the clock, or waits",
    **dict.fromkeys(
        ["_io", "io", "posix", "nt", "_socket", "select", "_posixsubprocess", "mmap", "_sqlite3"],
        "it uses files or the operating system",
    ),
}
_IMPURE_NAMES = {
    **dict.fromkeys(["datetime.now", "datetime.utcnow", "datetime.today"], _IMPURE["time"]),
    **dict.fromkeys(["date.today"], _IMPURE["time"]),
    **dict.fromkeys(["input", "fromfile", "ndarray.tofile", "breakpoint"], _IMPURE["io"]),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread"], "it starts a thread"),
    **dict.fromkeys(["lock.acquire", "RLock.acquire", "lock.locked", "RLock.locked"], _LOCKS),
    "_lru_cache_wrapper.cache_clear": "it clears an lru_cache",
    "print": "it prints",
}
# By the name that a line uses, since PyTorch and Python call these for their own ends too.
_IMPURE_LINES = {
    **{name: f"it calls torch.{name}" for name in ambient.SETTERS},
    **dict.fromkeys(["current_thread", "get_ident", "get_native_id"], "it asks for its thread"),
}
# No hook sees one native function call another, as in `map(random.getrandbits, sizes)`.
_NATIVE_CALLERS = frozenset({"map", "starmap", "iter", "call", "filter", "reduce", "defaultdict"})
_IMPURE_ARGUMENTS = {
    **dict.fromkeys(["random", "getrandbits", "urandom"], _RANDOM),
    **dict.fromkeys(["perf_counter", "monotonic", "time_ns"], _IMPURE["time"]),
    "print": _IMPURE_NAMES["print"],
}
_PURE_NAMES = frozenset({"fspath", "_path_normpath", "_path_splitroot_ex"})
_FAKES = frozenset({"FakeTensor", "is_fake"})
_SEEDING = ("torch.random", "torch.cuda.random")


def require_pure_builtin(function: Any) -> None:
    owner, name = function.__self__, function.__qualname__
    home = function.__module__ or _defining_class(function).__module__
    if isinstance(owner, torch.Generator):
        raise UnsupportedError(_RANDOM)
    package = "numpy.random" if home.startswith("numpy.random") else home
    if (reason := _IMPURE_NAMES.get(name) or _IMPURE.get(package)) and name not in _PURE_NAMES:
        raise UnsupportedError(reason)
    if not origins.is_platform(home):
        raise UnsupportedError(f"it calls {home}.{name}, native code that accel cannot follow")


def require_pure_line(line: Line) -> None:
    if names := _IMPURE_LINES.keys() & line.names:
        raise UnsupportedError(_IMPURE_LINES[min(names)])
    if line.names & _NATIVE_CALLERS and (names := _IMPURE_ARGUMENTS.keys() & line.names):
        raise UnsupportedError(_IMPURE_ARGUMENTS[min(names)])


def require_blind_to_fakes(line: Line) -> None:
    is_exact = line.asks_type or "__class__" in line.names
    if line.names & ({"Tensor", "Parameter", *_FAKES} if is_exact else _FAKES):
        raise UnsupportedError("it asks for a tensor's exact type, which differs in a trace")


def require_pure_function(frame: types.FrameType, home: str) -> None:
    """For a function of the platform's that is about to start."""
    if home in _SEEDING:
        raise UnsupportedError(_RANDOM)
    if home == "torch.nn.modules.transformer" and frame.f_code.co_name == "forward":
        _require_same_on_the_fast_path(frame)


def _require_same_on_the_fast_path(frame: types.FrameType) -> None:
    """PyTorch's encoder has a path that no trace takes, and that treats masks differently."""
    given = frame.f_locals
    layer = given["self"]
    if layer.training or not torch.backends.mha.get_fastpath_enabled():
        return
    masks = [given.get(name) for name in ("mask", "src_mask", "src_key_padding_mask")]
    if getattr(layer, "use_nested_tensor", False) and masks[2] is not None and masks[0] is None:
        raise UnsupportedError(
            "nn.TransformerEncoder drops padded tokens; make it with enable_nested_tensor=False"
        )
    is_encoder = isinstance(layer, nn.TransformerEncoder | nn.TransformerEncoderLayer)
    if is_encoder and not _is_within_encoder(frame.f_back):
        first: Any = layer.layers[0] if isinstance(layer, nn.TransformerEncoder) else layer
        floats = any(mask is not None and mask.is_floating_point() for mask in masks)
        if floats and getattr(getattr(first, "self_attn", None), "batch_first", False):
            raise UnsupportedError("nn.TransformerEncoderLayer has a float mask; pass booleans")


def _is_within_encoder(frame: types.FrameType | None) -> bool:
    while frame and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    return frame is not None


def _defining_class(method: Any) -> type:
    owner = method.__self__
    classes = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
    native = (
        cls for cls in classes if isinstance(vars(cls).get(method.__name__), NATIVE_CALLABLES)
    )
    return next(native, object)
