"""Noticing that a component's layers run although its `forward` was never called.

Pipelines use some components through methods such as `get_text_features`. A hook on a layer would
notice that, but it would be pickled with the layer and take it off PyTorch's fast paths. So the
layer gets a table of backward hooks that reports being looked at, which every call does first.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from accel.model.components import is_pipeline, large_layers

_TABLE = "_backward_hooks"
_CALL = nn.Module._call_impl.__code__
# Below a frame of one of these modules, a call has been counted already.
_COUNTED = ("accel.model.swap", "accel.dispatch.contexts")


class _Tripwire(OrderedDict[int, Any]):
    # Both are weak, so that a layer that outlives its component does not keep it and its builds.
    component: Callable[[], nn.Module | None]
    count: Callable[[], Callable[[str], None] | None]

    def __bool__(self) -> bool:
        if torch.compiler.is_dynamo_compiling():  # It cannot trace a walk up the stack.
            return len(self) > 0
        component, count = (self.component(), self.count()) if vars(self) else (None, None)
        if component is not None and count and (method := _bypassing(component, sys._getframe(1))):
            count(f"{method} runs its layers without going through accel")
        return len(self) > 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles get a plain table."""
        return OrderedDict, (list(self.items()),)


def lay(component: nn.Module, count: Callable[[str], None]) -> None:
    """`count` gets the reason each time that one of the large layers runs outside `forward`."""
    for layer in _watched(component):
        table = vars(layer).get(_TABLE)
        if type(table) is OrderedDict and not table:  # A hook's handle refers to its table.
            table = vars(layer)[_TABLE] = _Tripwire()
        if isinstance(table, _Tripwire):
            table.component, table.count = weakref.ref(component), weakref.WeakMethod(count)


def lift(component: nn.Module) -> None:
    for layer in component.modules():
        table = vars(layer).get(_TABLE)
        if isinstance(table, _Tripwire) and vars(table) and table.component() is component:
            vars(table).clear()
            if not table:
                vars(layer)[_TABLE] = OrderedDict()


def _watched(component: nn.Module) -> Iterator[nn.Module]:
    for layer in large_layers(component):
        yield layer
        if type(layer).forward is nn.Module.forward:  # A list of blocks is never called itself.
            yield from layer.children()


def _bypassing(component: nn.Module, call: FrameType) -> str | None:
    """The method of the component, or of what holds it, that a layer's call comes from.

    Any other caller, such as a shallow copy that shares the layer, is not using the component.
    """
    if call.f_code is not _CALL or torch._C._current_graph_task_id() != -1:  # In a backward pass.
        return None
    handler = getattr(vars(call.f_locals["self"]).get("forward"), "handler", None)
    if getattr(handler, "component", None) is component:  # It is about to run in regions.
        return None
    frames = []
    frame = call.f_back
    while frame:
        if frame.f_globals.get("__name__") in _COUNTED:
            return None
        frames.append(frame)
        frame = frame.f_back
    for frame in frames:
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = frame.f_locals.get("self")
        if frame.f_code is _CALL and isinstance(vars(owner).get(_TABLE), _Tripwire):
            return None  # The enclosing layer has been counted.
        if is_pipeline(owner) or (isinstance(owner, nn.Module) and component in owner.modules()):
            return f"`{type(owner).__name__}.{frame.f_code.co_name}`"
    return None
