"""Watches the Python that runs during a trace, through the hooks that debuggers use.

Before each line runs, all that it can reach is described and watched. So the observer knows what
the call depends on, can undo what it changes, and stops it before it does what cannot be undone.
"""

from __future__ import annotations

import _lsprof
import contextlib
import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from accel.capture import effects, tracing_flags
from accel.capture.bytecode import Line, lines_of, with_parents
from accel.capture.memos import Memos
from accel.capture.numbers import NeedsValuesError, Symbol
from accel.errors import UnsupportedError
from accel.guard import ambient, origins
from accel.guard.follow import Follower
from accel.guard.reads import Reads
from accel.sizes import SYMBOLIC

# These report on the installation or write to a log. Nothing that they call is observed.
_UNOBSERVED = (
    *("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "packaging"),
    *("diffusers.utils.deprecation_utils", "diffusers.utils.import_utils"),
    *("diffusers.utils.logging", "peft.import_utils", "accelerate.utils.imports"),
    *("transformers.utils.import_utils", "transformers.utils.logging"),
)
_ASKS_IF_TRACED = frozenset(
    {"is_compiling", "is_exporting", "is_torchdynamo_compiling", "is_torchdynamo_exporting"}
)
_SIZE_METHODS = ("SymInt.", "SymFloat.", "SymBool.", "_make_user_magic.")
_NOT_OF_BOTH = {*dir(int)} ^ {*dir(torch.SymInt)}  # What `hasattr` could tell them apart by.
_READ_SIZES = {"shape", "size", "numel", "stride"}
_CHECKPOINT = "torch.utils.checkpoint"
_MODULE_NAME = re.compile(r"\w[\w.]*")


class Stop(BaseException):
    """Ends a trace. The traced code's `except Exception` does not catch it."""


class NeedsImportError(Exception):
    """A module that was imported during a trace would be left with fake tensors."""


class _Resumption:
    """Reinstalls the hooks after one has raised.

    Python then removes the global trace function and clears the frame's. This object stands in as
    the frame's, so its `__del__` runs at just that moment.
    """

    def __init__(self, frame: types.FrameType, on_call: Any) -> None:
        self._frame, self._on_call, self._on_step = frame, on_call, frame.f_trace
        frame.f_trace = self  # type: ignore[assignment]

    def __del__(self) -> None:
        sys.settrace(self._on_call)
        self._frame.f_trace = self._on_step


class Observer:
    def __init__(self, follower: Follower, memos: Memos, failed_imports: set[str]) -> None:
        self.follower, self.memos, self._failed_imports = follower, memos, failed_imports
        self.failure: Exception | None = None
        self.has_symbols = self.has_open_sizes = False
        self._lines: dict[int, dict[int | None, Line]] = {}  # Those yet to run, by code.
        self._codes: list[types.CodeType] = []  # Kept, so that no `id` is used again.
        self._unobserved_frame: types.FrameType | None = None  # The unobserved call under way.
        self._modes: contextlib.ExitStack | None = None  # Those that it runs under.
        self._is_on = self._in_operator = False
        self._checked_natives = 0  # How many of `describer.bound_natives` are known to be pure.

    @contextlib.contextmanager
    def observing(self, first: Reads) -> Iterator[None]:
        """Raises if there is a `failure`, even if the traced code has swallowed it."""
        hooks = sys.gettrace(), sys.getprofile()
        try:
            with contextlib.suppress(Stop):
                self.note(first)
                self._is_on = True
                self._hook(self._on_call, self._on_builtin)
                yield
        except Exception as error:
            self.failure = self.failure or error
        finally:
            self._hook(None, None)
            self._is_on = False
            _reinstall(*hooks)
            if self._modes:
                self._modes.close()
        if self.failure:
            raise self.failure

    def stop(self, failure: Exception) -> NoReturn:
        self.failure = self.failure or failure
        raise Stop

    def note(self, reads: Reads) -> None:
        with torch._C.DisableTorchFunction():  # Reading a tensor's shape is no part of the call.
            self.follower.follow(reads)
        self.memos.meet()
        describer = self.follower.describer
        if describer.problem:
            self.stop(UnsupportedError(describer.problem))
        for function in describer.bound_natives[
            self._checked_natives :
        ]:  # No hook sees these called.
            self._stop_unless(effects.require_pure_builtin, function)
            self._checked_natives += 1

    def operate(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of PyTorch's functions, which is several times as fast without the hooks."""
        if not self._is_on:
            return operator(*args, **kwargs)
        # Calls with no tensor must go on, since they end `no_grad`, autocast and `vmap`.
        if self.failure and any(map(torch.is_tensor, tree_leaves(args))):
            raise Stop
        self._hook(None, None)
        name = getattr(operator, "__name__", "")
        if name not in self.follower.reads.attributes:
            self.note(Reads(attributes={name}))
        is_python = isinstance(operator, types.FunctionType)
        if is_python and (self.follower.has_patched_operators or _is_outside_platform(operator)):
            self._hook(self._on_call, self._on_builtin)
        self._in_operator = True
        try:
            return operator(*args, **kwargs)
        except Exception as error:  # With real tensors it might not have been raised.
            self.stop(error)
        finally:
            self._in_operator = False
            self._hook(self._on_call, self._on_builtin)

    @staticmethod
    def _hook(trace: Any, profile: Any) -> None:
        sys.setprofile(profile)
        sys.settrace(trace)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        try:
            return self._before_call(frame)
        except Stop:  # The `finally` blocks that it passes through must be observed too.
            _Resumption(frame, self._on_call)
            raise

    def _before_call(self, frame: types.FrameType) -> Any:
        code, home = frame.f_code, _home(frame)
        if code.co_name == "_find_and_load":
            self._before_import(frame.f_locals["name"])
        if self._unobserved_frame:
            if home == "logging":
                self._before_logging(frame, self._unobserved_frame)
            return None
        if code.co_name in _ASKS_IF_TRACED and origins.is_library(home) and _is_users(frame.f_back):
            return self._skip_frame(frame, tracing_flags.lowered())
        if code is torch.get_rng_state.__code__ and _home(frame.f_back or frame) == _CHECKPOINT:
            return self._skip_frame(frame)  # It is only kept for a backward pass.
        if code.co_name == "__annotate__":  # Before Python 3.14 this ran with the definition.
            return self._skip_frame(frame)
        if home.startswith(_UNOBSERVED) and _is_within(home, _UNOBSERVED):
            if code.co_name in ("import_module", "find_spec") and "package" in code.co_varnames:
                self.note(Reads(imports=with_parents(frame.f_locals["name"].lstrip("."))))
            elif home == "logging":
                self._before_logging(frame, frame)
            return self._skip_frame(frame)
        if self.memos.is_miss(code):
            return self._fill_cache(frame)
        if origins.is_platform(home):
            if self._in_operator:
                return None
            if code.co_name == "__torch_dispatch__":  # Straight from C, as by `torch.from_numpy`.
                return self._skip_frame(frame, torch._C.DisableTorchFunction())
            if self.has_open_sizes and code.co_qualname.startswith(_SIZE_METHODS):
                return self._before_size_method(frame)
            return self._before_platform(frame, home)
        if id(code) not in self._lines:
            self._before_first_run(frame, home)
        frame.f_trace_lines = bool(self._lines[id(code)])
        return self._on_step

    def _on_step(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "line" and frame.f_lineno in (lines := self._lines[id(frame.f_code)]):
            try:
                self._before_line(frame, lines)
            except Stop:
                _Resumption(frame, self._on_call)
                raise
        elif event == "exception":
            kind, error, _ = argument
            if kind is Stop:  # Python drops this hook too, if that is where it came from.
                sys.setprofile(self._on_builtin)
            has_symbols = self.has_symbols or self.has_open_sizes
            lacks_attribute = (
                kind is AttributeError and type(getattr(error, "obj", None)) in SYMBOLIC
            )
            if lacks_attribute or (has_symbols and issubclass(kind, TypeError)):
                self.failure = self.failure or NeedsValuesError()
            elif origins.package_of(kind) == "torch":  # Such as a branch on a fake value.
                self.failure = self.failure or error
        return self._on_step

    def _skip_frame(self, frame: types.FrameType, *modes: Any) -> Any:
        """Observe nothing until this frame returns."""
        self._unobserved_frame, frame.f_trace_lines = frame, False
        if modes:
            self._modes = contextlib.ExitStack()
            list(map(self._modes.enter_context, modes))
        return self._on_skipped

    def _on_skipped(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            modes, self._unobserved_frame, self._modes = self._modes, None, None
            if modes:
                modes.close()
        return self._on_skipped

    def _on_builtin(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self._unobserved_frame:
            return
        is_platform = origins.is_platform(_home(frame))
        if not (is_platform and self._in_operator):
            self._stop_unless(effects.require_pure_builtin, function)
        if function is warnings.warn and _is_users(frame):
            self.note(Reads(attributes={ambient.WARNINGS}))
            if ambient.warnings_repeat():
                self.stop(UnsupportedError("it warns, and the filters show each warning"))

    def _before_logging(self, frame: types.FrameType, outermost: types.FrameType) -> None:
        """Stop at a log record from user code, which a build would skip. Libraries are exempt."""
        if _home(outermost) == "logging" and _is_users(outermost.f_back):
            if frame.f_code is logging.Logger.isEnabledFor.__code__:
                self.note(Reads(loggers={frame.f_locals["self"].name}))
            elif frame.f_code is logging.Logger._log.__code__:
                self.stop(UnsupportedError("it writes to a log"))

    def _before_import(self, name: str) -> None:
        is_known = name in sys.modules or name in self._failed_imports or origins.is_platform(name)
        if not (is_known or self._in_operator or self._modes):
            self.stop(NeedsImportError(name))

    def _before_platform(self, frame: types.FrameType, home: str) -> None:
        name = frame.f_code.co_qualname
        if name == "_Environ.__getitem__":
            self.note(Reads(environment={os.fsdecode(frame.f_locals["key"])}))
        elif name == "_Environ.__iter__":
            self.stop(UnsupportedError("it reads all environment variables"))
        elif home.startswith("torch."):
            self._stop_unless(effects.require_pure_function, frame, home)

    def _before_size_method(self, frame: types.FrameType) -> Any:
        if _differs_from_python(frame):
            self.stop(NeedsValuesError())
        return self._skip_frame(frame)

    def _before_first_run(self, frame: types.FrameType, home: str) -> None:
        code = frame.f_code
        self.note(Reads(functions={(home, code.co_qualname)}))
        if id(code) not in self.follower.opened:  # The platform has found it, or an argument has.
            self.note(Reads(imports={home}, attributes=set(code.co_qualname.split("."))))
        if id(code) not in self.follower.opened:
            self.stop(
                UnsupportedError(f"it runs {home}.{code.co_qualname}, which accel cannot find")
            )
        self._codes.append(code)
        self._lines[id(code)] = lines_of(code, frame.f_globals)

    def _before_line(self, frame: types.FrameType, lines: dict[int | None, Line]) -> None:
        line = lines[frame.f_lineno]
        self._stop_unless(effects.require_pure_line, line)
        if _is_users(frame):
            self._stop_unless(effects.require_blind_to_fakes, line)
        self.note(line.reads)
        if self.has_open_sizes and _is_users(frame) and _may_tell_a_symbol(line):
            self.stop(NeedsValuesError())
        may_tell_sizes = self.has_open_sizes and line.asks_if_number
        if not (line.names_modules or may_tell_sizes or (line.asks_type and self.has_symbols)):
            del lines[frame.f_lineno]
            return
        values = list(map(frame.f_locals.get, line.variables))
        if line.asks_type and any(type(value) is Symbol for value in values):
            self.stop(NeedsValuesError())
        if may_tell_sizes and (line.names & _READ_SIZES or _holds_size(values)):
            self.stop(NeedsValuesError())
        if line.names_modules:
            texts = line.texts.union(value for value in values if type(value) is str)
            self.note(Reads(imports=set(filter(_MODULE_NAME.fullmatch, texts))))

    def _fill_cache(self, frame: types.FrameType) -> Any:
        self._stop_unless(self.memos.before_filling, frame)
        self._skip_frame(frame, _disable_current_modes(), torch._C.DisableTorchFunction())
        return self._on_filling

    def _on_filling(self, frame: types.FrameType, event: str, result: Any) -> Any:
        if event == "return":  # It is state from now on. The next attempt finds it in the cache.
            self.follower.describer.describe(result)
        self._on_skipped(frame, event, result)
        return self._on_filling

    def _stop_unless(self, require: Callable[..., None], *arguments: Any) -> None:
        try:
            with torch._C.DisableTorchFunction():
                require(*arguments)
        except (UnsupportedError, NeedsValuesError) as error:
            self.stop(error)


def _reinstall(trace: Any, profile: Any) -> None:
    sys.settrace(trace)
    if profile is None or callable(profile):
        sys.setprofile(profile)
    elif isinstance(profile, _lsprof.Profiler):  # cProfile's hook is native, and this is its state.
        profile.enable()


def _may_tell_a_symbol(line: Line) -> bool:
    """A size may reach the line by any route, so its operands are not looked at."""
    return line.asks_type or line.asks_class or not line.texts.isdisjoint(_NOT_OF_BOTH)


def _differs_from_python(frame: types.FrameType) -> bool:
    """Whether a symbol's method may give another result than its value's would."""
    given = frame.f_locals
    if frame.f_code.co_qualname == "SymInt.__round__":
        return given["ndigits"] is not None
    if given.get("method") in ("add", "sub", "mul"):
        # SymPy regroups sums and products, which changes how they round.
        floats = [each.node.expr for each in given.values() if type(each) is torch.SymFloat]
        return any(each.is_Add or each.is_Mul for each in floats)
    # A symbol's text is its name. Libraries write sizes only into error messages.
    return frame.f_code.co_name == "__repr__" and _is_users(frame.f_back)


def _holds_size(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_size, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SYMBOLIC)


def _home(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: types.FrameType | None) -> bool:
    """Whether its code is neither the platform's nor from a library that accel is written for."""
    return frame is not None and not origins.is_library(_home(frame))


def _is_outside_platform(function: Any) -> bool:
    return not origins.is_platform(str(function.__globals__.get("__name__")))


def _is_within(module_name: str, packages: tuple[str, ...]) -> bool:
    return not with_parents(module_name).isdisjoint(packages)
