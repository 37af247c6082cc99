"""Tracing one call with `torch.export`, leaving no mark on the user's objects."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import config as fx_config

from accel.capture import graphs
from accel.capture.call import Call, is_leaf
from accel.capture.captures import Capture, Constant
from accel.capture.numbers import Condition, Symbol, SymbolsInOperators, as_tensor, fixed
from accel.capture.structure import flatten, unflatten
from accel.capture.twin import Twin
from accel.errors import UnsupportedError, summarise
from accel.guard import origins
from accel.guard.snapshot import Snapshot
from accel.guard.versions import version
from accel.protocol import Graph
from accel.store import digest

# While it runs, `torch.export` patches `nn.Module` and sets flags for the whole process.
_exporting = threading.RLock()


def trace(snapshot: Snapshot, call: Call) -> tuple[Capture, Graph]:
    has_numbers = len(call.leaves) > len(call.tensors)
    with _exporting, torch.inference_mode(False), torch.no_grad():
        if has_numbers:
            with contextlib.suppress(Exception):  # Some code takes only real numbers.
                return _Tracing(snapshot, call, symbolic=True).run()
        try:
            return _Tracing(snapshot, call, symbolic=False).run()
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"torch.export cannot trace it ({summarise(error)})") from error


def flatten_result(result: Any) -> tuple[Any, list[torch.Tensor]]:
    leaves: list[Any] = []
    structure = flatten(result, leaves, lambda x: type(x) is Symbol or torch.is_tensor(x))
    if any(type(leaf) is Symbol for leaf in leaves):
        return flatten_result(unflatten(structure, map(fixed, leaves)))
    return structure, leaves


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._function(*tensors)


class _Tracing:
    """The exported function takes the weights, and then a tensor for each of the call's leaves."""

    def __init__(self, snapshot: Snapshot, call: Call, symbolic: bool) -> None:
        self._snapshot, self._call, self._symbolic = snapshot, call, symbolic
        self._conditions: set[Condition] = set()
        self._structure: Any = None

    def run(self) -> tuple[Capture, Graph]:
        real = [source.tensor for source in self._snapshot.sources.values()]
        real += [leaf if torch.is_tensor(leaf) else as_tensor(leaf) for leaf in self._call.leaves]
        kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in real]
        with FakeTensorMode():
            fakes = tuple(torch.empty(s, dtype=dtype, device=device) for s, dtype, device in kinds)
        with _no_side_effects(self._snapshot), _without_stack_traces():
            program = torch.export.export(_Function(self._forward), fakes, strict=False)
        return self._capture(graphs.functional(program, bool(self._call.autocast)))

    def _forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names = self._snapshot.sources
        leaves = [self._stand_in(i, tensor) for i, tensor in enumerate(tensors[len(names) :])]
        args, kwargs, scales = unflatten(self._call.structure, iter(leaves))
        twin = Twin(self._snapshot, dict(zip(names, tensors, strict=False)), scales)
        has_symbols = any(type(leaf) is Symbol for leaf in leaves)
        with (
            SymbolsInOperators() if has_symbols else contextlib.nullcontext(),
            _unchanged_arguments(twin.root, (args, kwargs)),
        ):
            result = twin.root.forward(*args, **kwargs)
        twin.require_unchanged()
        self._structure, outputs = flatten_result(result)
        if not outputs:
            raise UnsupportedError("it returns no tensors")
        return tuple(outputs)

    def _stand_in(self, position: int, tensor: torch.Tensor) -> Any:
        leaf = self._call.leaves[position]
        if torch.is_tensor(leaf):
            return tensor
        symbol = Symbol(leaf, tensor, {position}, self._conditions)
        return symbol if self._symbolic else fixed(symbol)

    def _capture(self, program: ExportedProgram) -> tuple[Capture, Graph]:
        placeholders = program.graph.find_nodes(op="placeholder")
        lifted = len(placeholders) - len(self._snapshot.sources) - len(self._call.leaves)
        constants = [
            _constant(program.constants[spec.target or ""])
            for spec in program.graph_signature.input_specs[:lifted]
        ]
        names = [*(constant.version for constant in constants), *self._snapshot.sources]
        named = dict(zip(placeholders, names, strict=False))
        positions = {node: i for i, node in enumerate(placeholders[len(names) :])}

        nodes = graphs.live_nodes(program.graph)
        graph = graphs.assemble(nodes, {node: named[node] for node in nodes if node in named})
        values = [node.meta["val"] for node in nodes[-1].args[0]]  # type: ignore[union-attr]
        if not all(type(size) is int for value in values for size in value.shape):
            raise UnsupportedError("the size of a result depends on a tensor's values")
        conditions = sorted(self._conditions, key=repr)
        capture = Capture(
            fingerprint=graphs.fingerprint(graph),
            inputs=[positions[node] for node in nodes if node in positions],
            conditions=conditions,
            outcomes=[condition.outcome(self._call.leaves) for condition in conditions],
            structure=self._structure,
            outputs=[
                (list(value.shape), str(value.dtype).removeprefix("torch."), str(value.device))
                for value in values
            ],
            constants={c.version: c for c in constants if c.version in graph.weights},
        )
        return capture, graph


def _constant(value: Any) -> Constant:
    tensor = value.detach().clone(memory_format=torch.contiguous_format)
    return Constant(f"constant {digest(repr(version(tensor)))}", tensor)


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Nothing reads them, and they take a fifth of the time."""
    before, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def _no_side_effects(snapshot: Snapshot) -> Iterator[None]:
    """A graph would drop a side effect, so undo any that the body has, and refuse the call."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        changed = snapshot.watch.roll_back()
        drew = random.getstate() != python_state
        drew |= repr(np.random.get_state(legacy=False)) != repr(numpy_state)
        if drew:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
    if changed or drew:
        raise UnsupportedError(
            "a call changes Python state, such as a list or a counter"
            if changed
            else "it draws random numbers from Python or NumPy"
        )


@contextlib.contextmanager
def _unchanged_arguments(module: nn.Module, arguments: Any) -> Iterator[None]:
    before: list[Any] = []
    after: list[Any] = []
    structure = flatten(arguments, before, is_leaf)
    yield
    same_structure = flatten(arguments, after, is_leaf) == structure
    if same_structure and list(map(id, after)) == list(map(id, before)):
        return
    # diffusers' models use up lists of residuals, which its pipelines make anew for each step.
    only_lost = len(after) < len(before) and set(map(id, after)) <= set(map(id, before))
    if not (only_lost and origins.package_of(type(module)) == "diffusers"):
        raise UnsupportedError("a call changes a list or dict that it is given")
