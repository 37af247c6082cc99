"""Intercepting a module's `forward` while the module itself stays in place."""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from accel.model import bypasses

# What a module gains while it is intercepted, besides `forward`.
ADDED = ("__getstate__", "__deepcopy__", "_call_impl", "_apply")


class Handler(Protocol):
    """One that also has `count_eager(reason)` is told of the calls that go round it."""

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict) -> Any: ...

    def for_copy(self, module: nn.Module) -> Handler | None: ...


class Interceptor:
    """Stands in for `forward`. Without a handler, it only passes calls on."""

    # `functools.wraps` copies whatever is in `__dict__` into each wrapper.
    __slots__ = (
        *("__dict__", "__weakref__", "module", "patch", "key"),
        *("handler", "counter", "calls", "was_traced", "successor"),
    )

    def __init__(self, module: nn.Module, patch: Callable[..., Any] | None) -> None:
        self.module, self.patch, self.key = module, patch, _key(module)
        self.handler: Handler | None = None
        self.counter: Callable[[str], None] | None = None
        self.calls, self.was_traced = 0, False
        self.successor: Interceptor | None = None
        self.__name__, self.__doc__ = "forward", self.__wrapped__.__doc__
        interceptors[self.key] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What would run without accel. `inspect.signature` reads this too."""
        return self.patch or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        # Libraries read a method's `__code__`, `__func__` and `__self__`.
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (handler := self.handler) is None:
            if self.successor and not torch.compiler.is_dynamo_compiling():
                self.successor.count_eager()
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            from accel.model.under_dynamo import note

            if self.counter:  # Or Dynamo would guard on the key, and trace each block anew.
                note(self.key)
            if self.patch is None:  # Binding a method would break the graph.
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.patch(*args, **kwargs)
        self.calls += 1
        return handler(self.__wrapped__, args, kwargs)

    def hand_to(self, handler: Handler | None) -> None:
        """A handler that does not count, such as a stopwatch, leaves that to the one before it."""
        self.handler = handler
        self.counter = getattr(handler, "count_eager", self.counter if handler else None)

    def count_eager(self) -> None:
        """Note a call of the module that did not get as far as the handler."""
        self.calls += 1
        if self.counter:
            self.counter("`torch.compile` or another `forward` has taken accel's place")

    def reinstate(self, anew: bool = False) -> Interceptor:
        """Return to a module whose `forward` is plain again, as after `del module.forward`."""
        state, slot = _slot(self.module)
        if not _is_plain(self.module, state.get(slot)):
            return self
        if not (anew or self.patch):  # Whoever has kept this one still expects its patch.
            state[slot] = self
            return self
        self.successor = state[slot] = successor = Interceptor(self.module, None)
        successor.handler, successor.counter = self.handler, self.counter
        self.hand_to(None)
        self.equip()
        successor.equip()
        return successor

    def equip(self) -> None:
        """Give the module what it needs while there is a handler, or else take that away."""
        state = vars(self.module)
        if self.handler is None:
            for name in ADDED:
                state.pop(name, None)
        elif not hasattr(type(self.module), "__deepcopy__"):
            state.update(__getstate__=self.plain_state, __deepcopy__=self.copy_module)
        if self.counter:
            state.setdefault("_call_impl", _CallWrapper(self, None))
            state.setdefault("_apply", _ApplyWrapper(self.module))
        if traced := state.get("_compiled_call_impl"):  # From `module.compile()`.
            traced = traced.traced if isinstance(traced, _CallWrapper) else traced
            state["_compiled_call_impl"] = _CallWrapper(self, traced) if self.counter else traced

    def __deepcopy__(self, memo: dict[int, Any]) -> Interceptor:
        module = copy.deepcopy(self.module, memo)
        if id(self) not in memo:
            memo[id(self)] = twin = Interceptor(module, copy.deepcopy(self.patch, memo))
            twin.hand_to(self.handler and self.handler.for_copy(module))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the plain `forward`, so that the file opens without accel."""
        return self.__wrapped__.__reduce_ex__(protocol)

    def plain_state(self) -> dict[str, Any]:
        """The module's `__getstate__`. A shallow copy must not send its calls to the original."""
        state = type(self.module).__getstate__(self.module)
        state = {name: value for name, value in state.items() if name not in ADDED}
        if state.get("forward") is self and self.patch is None:
            del state["forward"]
        return state

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        """The module's `__deepcopy__`, which keeps the copy compiled."""
        if own := getattr(type(self.module), "__deepcopy__", None):  # As after `parametrize`.
            return own(self.module, memo)
        duplicate = memo[id(self.module)] = object.__new__(type(self.module))
        duplicate.__setstate__(copy.deepcopy(self.plain_state(), memo))
        intercept(duplicate, self.handler and self.handler.for_copy(duplicate))
        return duplicate


class _CallWrapper:
    """A module's `_call_impl`. It notices when `forward` has been replaced or deleted."""

    def __init__(self, interceptor: Interceptor, traced: Callable[..., Any] | None) -> None:
        self._interceptor, self.traced = interceptor, traced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, key = self._interceptor.module, self._interceptor.key
        if torch.compiler.is_dynamo_compiling():
            from accel.model.under_dynamo import note

            note(key)
            return type(module)._call_impl(module, *args, **kwargs)
        call = self.traced or types.MethodType(type(module)._call_impl, module)
        interceptor = interceptors.get(key)
        if interceptor is None or interceptor.counter is None:
            return call(*args, **kwargs)
        interceptor = interceptor.reinstate()
        calls = interceptor.calls
        result = call(*args, **kwargs)
        if interceptor.calls == calls:
            interceptor.count_eager()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> _CallWrapper:
        return _CallWrapper(copy.deepcopy(self._interceptor, memo), None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self._interceptor.module, "_call_impl")


class _ApplyWrapper:
    """A module's `_apply`, through which it is moved or cast. Its owner may follow each weight."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        following = getattr(owner(self._module), "following", None)
        convert = following(fn) if following else fn
        return type(self._module)._apply(self._module, convert, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _ApplyWrapper:
        return _ApplyWrapper(copy.deepcopy(self._module, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self._module, "_apply")


# Others may wrap an interceptor in turn, so it cannot always be found on its module.
interceptors: weakref.WeakValueDictionary[str, Interceptor] = weakref.WeakValueDictionary()


def handler_of(module: nn.Module) -> Handler | None:
    interceptor = interceptors.get(_key(module))
    return interceptor.handler if interceptor else None


def owner(module: nn.Module) -> Any:
    """The handler that counts the module's calls, even while another stands in front of it."""
    interceptor = interceptors.get(_key(module))
    return getattr(interceptor and interceptor.counter, "__self__", None)


def intercept(module: nn.Module, handler: Handler | None) -> None:
    """Send the module's calls to `handler`, or with None put the module back as it was."""
    (state, slot), interceptor = _slot(module), interceptors.get(_key(module))
    found = state.get(slot)
    if interceptor is None:
        if handler is None:
            return
        interceptor = state[slot] = Interceptor(module, None if _is_plain(module, found) else found)
    elif handler is not None:
        interceptor = interceptor.reinstate(anew=True)
    if interceptor.counter:
        bypasses.lift(module)
    interceptor.hand_to(handler)
    interceptor.equip()
    if interceptor.counter:
        bypasses.lay(module, interceptor.counter)
    if handler is None and id(found) == id(interceptor):
        del interceptors[interceptor.key], state[slot]
        if interceptor.patch or slot != "forward" or state is not vars(module):
            state[slot] = interceptor.__wrapped__


def release(root: nn.Module, kind: type) -> None:
    """Put back each module in the tree whose handler is of that kind."""
    for module in root.modules():
        if isinstance(handler_of(module), kind):
            intercept(module, None)


@contextlib.contextmanager
def intercepting(handlers: Mapping[nn.Module, Handler], keep: bool) -> Iterator[None]:
    """Put the earlier handlers back after an error and, unless `keep`, after success too."""
    earlier = {module: handler_of(module) for module in handlers}
    try:
        for module, handler in handlers.items():
            intercept(module, handler)
        yield
        if keep:
            earlier.clear()
    finally:
        for module, previous in earlier.items():
            intercept(module, previous)


def is_free(module: nn.Module) -> bool:
    """Whether its plain `forward` would run, and nobody has asked for its calls."""
    state, slot = _slot(module)
    found, handler = state.get(slot), handler_of(module)
    if module._compiled_call_impl is not None or hasattr(handler, "count_eager"):
        return False
    return is_unpatched(module, found) and not (handler and isinstance(found, Interceptor))


def is_given_to_dynamo(module: nn.Module) -> bool:
    """Whether `torch.compile` has taken it, in place or as a wrapper."""
    is_wrapped = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return is_wrapped or module._compiled_call_impl is not None


def is_unpatched(module: nn.Module, forward: object) -> bool:
    """Whether a `forward` found on an instance, if any, does just what its class's does."""
    if isinstance(forward, Interceptor):
        return forward.module is module and forward.patch is None
    return forward is None or forward == types.MethodType(type(module).forward, module)


def _is_plain(module: nn.Module, forward: object) -> bool:
    return not isinstance(forward, Interceptor) and is_unpatched(module, forward)


def _slot(module: nn.Module) -> tuple[dict[str, Any], str]:
    """Where the interceptor belongs: inside accelerate's and diffusers' hooks, if it has any."""
    state = vars(module)
    if is_unpatched(module, state.get("forward")):
        return state, "forward"
    for innermost in getattr(state.get("_diffusers_hook"), "_fn_refs", [])[:1]:
        name = "forward" if innermost.original_forward is None else "original_forward"
        if is_unpatched(module, getattr(innermost, name)):
            return vars(innermost), name
    return state, "_old_forward" if "_hf_hook" in state else "forward"


def _key(module: nn.Module) -> str:
    """Text, which Dynamo keeps constant. It may make a number symbolic."""
    return str(id(module))
