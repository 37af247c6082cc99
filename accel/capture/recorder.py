"""Writes down the operators that run on fake tensors, as a graph without side effects.

`torch.export` does the same job several times as slowly, and each new size needs a trace.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from accel.capture import graphs, in_place, tracing_flags
from accel.capture.fakes import Fakes, storage_of
from accel.errors import UnsupportedError
from accel.sizes import add_call

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
# Brings back the dispatcher's state from before a mode took the operator.
_as_on_entry = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(eq=False)
class _Value:
    """A tensor, and the node that has its values. A view's is out of date after a write."""

    tensor: Tensor
    node: fx.Node
    base: _Value | None = None
    call: Any = None  # What makes a view from its base: operator, args, kwargs and which result.
    writes: int = 0  # To its memory, when the node was made.

    @property
    def root(self) -> _Value:
        return self.base.root if self.base else self


class Recorder(TorchDispatchMode):
    def __init__(self, symbols: ShapeEnv | None = None) -> None:
        super().__init__()
        self.graph, self._fakes = fx.Graph(), Fakes(symbols)
        self.constants: dict[fx.Node, Tensor] = {}  # What the code makes from Python's data.
        self._values: dict[int, _Value] = {}
        self._inputs: set[_Value] = set()
        self._copies_of_constants: set[_Value] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def add_input(
        self, real: Tensor, strides: Sequence[int] | None = None, shape: Sequence[Any] = ()
    ) -> Tensor:
        fake = self._fakes.like(real, shape or real.shape, strides)
        self._values[id(fake)] = value = _Value(fake, self._placeholder(fake))
        self._inputs.add(value)
        return fake

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """With autograd left out, composite operators such as `linear` arrive whole."""
        below_autograd = torch._C._AutoDispatchBelowAutograd()  # type: ignore[attr-defined]
        with tracing_flags.raised(), below_autograd, self._fakes.mode, self:
            yield

    def finish(self, results: Sequence[Tensor]) -> None:
        self.graph.output(tuple(map(self._node, results)))

    def exposes_a_constant(self, results: Sequence[Tensor]) -> bool:
        """Whether the memory of one is written to, or returned."""
        returned = {self._value(each).root for each in results}
        return any(each.writes or each in returned for each in self._copies_of_constants)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _DEVICE:
            return args[0].fake_device
        with torch._C.DisableTorchFunction():
            kwargs = kwargs or {}
            if function is aten.lift_fresh.default and id(args[0]) not in self._values:
                return self._constant(args[0])
            if function._schema.is_mutable:
                return self._write(function, args, kwargs)
            if self._autocasts_inside(function, args, kwargs):
                with _as_on_entry(), self:
                    return function._op_dk(_COMPOSITE, *args, **kwargs)
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = _tensors([*args, *kwargs.values()])
        result = self._fakes.result(function, args, kwargs, operands)
        if not (made := _tensors([result])):
            return result
        node = self._add(function, args, kwargs, result)
        for item, tensor in enumerate(made if torch.is_tensor(result) else result):
            if isinstance(tensor, Tensor):
                call = function, args, kwargs, None if tensor is result else item
                self._bind(tensor, self._item(node, call[-1]), operands, call)
        return result

    def _autocasts_inside(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether autocast passes over it but not over its parts, as with `einsum` on a CPU."""
        with _as_on_entry():
            if not (
                torch._C._is_any_autocast_enabled()
                and function.has_kernel_for_dispatch_key(_COMPOSITE)
            ):
                return False
            devices = {each.device.type for each in _tensors(args)}
            keys = (
                getattr(torch._C.DispatchKey, f"Autocast{each.upper()}", None) for each in devices
            )
            if any(key and function.has_kernel_for_dispatch_key(key) for key in keys):
                return False
        args, kwargs = self._unmixed((args, kwargs), _tensors([*args, *kwargs.values()]))
        plain = _tensors([self._fakes.compute(function, args, kwargs)])
        with _as_on_entry():
            casting = _tensors([self._fakes.compute(function, args, kwargs)])
        return [x.dtype for x in casting] != [x.dtype for x in plain]

    def _unmixed(self, arguments: Any, operands: list[Tensor]) -> Any:
        """Without autocast, a product of a 16-bit tensor and an fp32 one would raise."""
        if all(x.dtype != torch.float32 for x in operands):
            return arguments

        def widened(x: Tensor) -> Tensor:
            is_half = x.is_floating_point() and x.itemsize == 2
            return self._fakes.compute(aten.to.dtype, (x, torch.float32), {}) if is_half else x

        return tree_map_only(Tensor, widened, arguments)

    def _bind(self, tensor: Tensor, node: fx.Node, operands: list[Tensor], call: Any) -> None:
        if known := self._values.get(id(tensor)):  # The operator has returned its argument.
            known.node = node
            return
        self._values[id(tensor)] = value = _Value(tensor, node)
        storage = storage_of(tensor)
        if base := next((self._value(x) for x in operands if storage_of(x) == storage), None):
            value.base, value.call, value.writes = base, call, base.root.writes

    def _constant(self, real: Tensor) -> Tensor:
        with _disable_current_modes():
            values = real.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        fake = aten.lift_fresh.default(real)
        source = self._placeholder(self._fakes.like(real, real.shape, None))
        self.constants[source] = values
        node = self._add(aten.lift_fresh_copy.default, (source,), {}, fake)
        self._values[id(fake)] = value = _Value(fake, node)
        self._copies_of_constants.add(value)
        return fake

    def _write(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is aten.detach_.default:
            return args[0]
        if function is aten.fill_diagonal_.default and args[0].ndim == 2 and not any(args[2:]):
            with self:  # It has no form that changes nothing.
                args[0].diagonal().fill_(args[1])
            return args[0]
        graphs.require_not_random(function, args, kwargs)
        targets, inputs = in_place.written(function, args, kwargs)
        if any(self._value(target).root in self._inputs for target in targets):
            raise UnsupportedError(graphs.CHANGES_A_TENSOR)
        if torch.Tag.inplace_view in function.tags:
            return self._change_view(function, args, kwargs)
        results = _tensors([self._call(in_place.out_of_place(function), args, inputs)])
        with self:
            for target, result in zip(targets, results, strict=True):
                in_place.require_to_fit(function, target, result)
                self._assign(self._value(target), result)
        # This checks the dtypes, and forgets a known value.
        return self._fakes.compute(function, args, kwargs)

    def _assign(self, value: _Value, result: Tensor) -> None:
        """Give a tensor new values, and so all the tensors that it is a view of."""
        old = value.tensor
        if result.dtype != old.dtype:
            result = result.to(old.dtype)
        if result.stride() != old.stride():
            result = in_place.laid_out(result, old)
        if base := value.base:
            function, args, kwargs, item = value.call

            def view(other: Tensor) -> Tensor:
                swapped = tree_map_only(Tensor, lambda x: other if x is base.tensor else x, args)
                picked = function(*swapped, **kwargs)
                return picked if item is None else picked[item]

            self._assign(base, in_place.scattered(base.tensor, result, function, args, view))
        value.node, value.writes = self._node(result), value.root.writes + (not base)

    def _change_view(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """As `unsqueeze_` does. Earlier nodes and views go on with a copy of the old shape."""
        tensor, viewing = args[0], in_place.out_of_place(function)
        if not viewing.is_view:
            raise UnsupportedError(f"it uses {function}, which has side effects")
        value, old = self._value(tensor), aten.alias.default(tensor)

        def swapped(values: Any) -> Any:
            return tree_map_only(Tensor, lambda x: old if x is tensor else x, values)

        for node in self.graph.nodes:
            node.meta["val"] = swapped(node.meta["val"])
        for each in self._values.values():
            each.call = swapped(each.call)
        value.tensor, self._values[id(old)] = old, self._values.pop(id(tensor))
        self._fakes.compute(function, args, kwargs)
        call = viewing, (old, *args[1:]), kwargs, None
        self._bind(tensor, self._add(*call[:3], tensor), [old], call)
        return tensor

    def _value(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._values:
            raise UnsupportedError("it uses a tensor that accel cannot find")
        return self._values[id(tensor)]

    def _node(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._node, argument)]
        if not isinstance(argument, Tensor):
            return argument
        value = self._value(argument)
        if value.base and value.writes != value.root.writes:
            function, args, kwargs, item = value.call
            whole = value.tensor if item is None else self._results_of(value)
            value.node = self._item(self._add(function, args, kwargs, whole), item)
            value.writes = value.root.writes
        return value.node

    def _results_of(self, value: _Value) -> Any:
        with _disable_current_modes(), self._fakes.mode:
            return self._fakes.compute(*value.call[:3])

    def _add(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> fx.Node:
        named = {name: self._node(each) for name, each in kwargs.items()}
        node = add_call(self.graph, function, tuple(map(self._node, args)), named)
        node.meta["val"] = result
        return node

    def _item(self, node: fx.Node, item: int | None) -> fx.Node:
        if item is None:
            return node
        return self._add(operator.getitem, (node, item), {}, node.meta["val"][item])

    def _placeholder(self, fake: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self._inputs) + len(self.constants)}")
        node.meta["val"] = fake
        return node


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
