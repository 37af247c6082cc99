"""Intercepting a module's `forward` while the module itself stays in place."""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from torch import nn


class Handler(Protocol):
    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict) -> Any: ...

    def for_copy(self, module: nn.Module) -> Handler | None: ...


class Interceptor:
    """Stands in for `forward`. Without a handler, it only passes calls on."""

    def __init__(self, module: nn.Module, patch: Callable[..., Any] | None) -> None:
        self.module = module
        self.patch = patch
        self.handler: Handler | None = None
        self.__name__, self.__doc__ = "forward", self.__wrapped__.__doc__
        _interceptors[id(module)] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What would run without accel. `inspect.signature` reads this too."""
        return self.patch or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        # Libraries read a method's `__code__`, `__func__` and `__self__`.
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (handler := self.handler) is None:
            return self.__wrapped__(*args, **kwargs)
        return handler(self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Interceptor:
        module = copy.deepcopy(self.module, memo)
        if id(self) not in memo:
            memo[id(self)] = twin = Interceptor(module, copy.deepcopy(self.patch, memo))
            twin.handler = self.handler and self.handler.for_copy(module)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the plain `forward`, so that the file opens without accel."""
        return self.__wrapped__.__reduce_ex__(protocol)

    def plain_state(self) -> dict[str, Any]:
        """The module's `__getstate__`. A shallow copy must not send its calls to the original."""
        state = type(self.module).__getstate__(self.module)
        state = {name: value for name, value in state.items() if name not in _COPYING}
        if state.get("forward") is self and self.patch is None:
            del state["forward"]
        return state

    def copy_module(self, memo: dict[int, Any]) -> nn.Module:
        """The module's `__deepcopy__`, which keeps the copy compiled."""
        duplicate = memo[id(self.module)] = object.__new__(type(self.module))
        duplicate.__setstate__(copy.deepcopy(self.plain_state(), memo))
        intercept(duplicate, self.handler and self.handler.for_copy(duplicate))
        return duplicate


_COPYING = ("__getstate__", "__deepcopy__")

# Others may wrap an interceptor in turn, so it cannot always be found on its module.
_interceptors: weakref.WeakValueDictionary[int, Interceptor] = weakref.WeakValueDictionary()


def handler_of(module: nn.Module) -> Handler | None:
    interceptor = _interceptors.get(id(module))
    return interceptor.handler if interceptor else None


def intercept(module: nn.Module, handler: Handler | None) -> None:
    """Send the module's calls to `handler`, or with None put the module back as it was."""
    slot = "_old_forward" if "_hf_hook" in vars(module) else "forward"  # Inside accelerate's hook.
    state, interceptor = vars(module), _interceptors.get(id(module))
    found = state.get(slot)
    is_plain = not isinstance(found, Interceptor) and is_unpatched(module, found)
    if handler is not None and (interceptor is None or is_plain):
        if interceptor is not None:  # It has been taken off the module.
            interceptor.handler = None
        interceptor = state[slot] = Interceptor(module, None if is_plain else found)
    if interceptor is None:
        return
    interceptor.handler = handler
    if handler is not None and not hasattr(type(module), "__deepcopy__"):
        state.update(__getstate__=interceptor.plain_state, __deepcopy__=interceptor.copy_module)
    elif handler is None:
        for name in _COPYING:
            state.pop(name, None)
        if id(found) == id(interceptor):
            del _interceptors[id(module)], state[slot]
            if interceptor.patch or slot != "forward":
                state[slot] = interceptor.__wrapped__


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


def is_unpatched(module: nn.Module, forward: object) -> bool:
    """Whether a `forward` found on an instance, if any, does just what its class's does."""
    if isinstance(forward, Interceptor):
        return forward.module is module and forward.patch is None
    return forward is None or forward == types.MethodType(type(module).forward, module)
