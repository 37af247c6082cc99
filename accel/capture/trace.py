"""Tracing one call with `torch.export`, leaving no mark on the user's objects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import config as fx_config

from accel.capture import graphs
from accel.capture.call import Call
from accel.capture.captures import Capture, Constant
from accel.capture.numbers import as_tensor
from accel.capture.replay import Replay
from accel.errors import SideEffectError, UnsupportedError, summarise
from accel.guard.snapshot import Snapshot
from accel.guard.versions import version
from accel.protocol import Graph, tracing
from accel.store import digest


class ChangedMeanwhileError(UnsupportedError):
    """Another thread changed the model during a trace, so the next call may do better."""


def trace(snapshot: Snapshot, call: Call) -> tuple[Capture, Graph]:
    with tracing, torch.inference_mode(False), torch.no_grad():
        traced, changes = _trace_and_undo(snapshot, call)
        if changes:
            # What changes again is the call's own doing. The rest is another thread's, and stays.
            own = _trace_and_undo(snapshot, call)[1]
            for place in changes.keys() - own.keys():
                changes[place]()
            if own:
                raise SideEffectError("a call changes Python state, such as a list or a counter")
    if snapshot.watch.changed() and Snapshot(snapshot.root.module).key != snapshot.key:
        raise ChangedMeanwhileError("it was changed while it was being traced")
    if isinstance(traced, UnsupportedError):
        raise traced
    if isinstance(traced, Exception):
        raise UnsupportedError(f"torch.export cannot trace it ({summarise(traced)})") from traced
    return traced


def _trace_and_undo(
    snapshot: Snapshot, call: Call
) -> tuple[tuple[Capture, Graph] | Exception, dict[int, Callable[[], None]]]:
    """A trace's side effects would leave fake tensors in the user's lists."""
    outcome: tuple[Capture, Graph] | Exception
    changes: dict[int, Callable[[], None]] = {}
    has_numbers = len(call.leaves) > len(call.tensors)
    for symbolic in (True, False) if has_numbers else (False,):  # Some code needs real numbers.
        try:
            outcome = _Tracing(snapshot, call, symbolic).run()
            break
        except Exception as error:
            outcome = error
        finally:
            changes |= snapshot.watch.roll_back()
    return outcome, changes


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._function(*tensors)


class _Tracing:
    """The exported function takes the weights, and then a tensor for each of the call's leaves."""

    def __init__(self, snapshot: Snapshot, call: Call, symbolic: bool) -> None:
        self._snapshot, self._call = snapshot, call
        self._replay = Replay(snapshot, call, symbolic)

    def run(self) -> tuple[Capture, Graph]:
        real = [source.tensor for source in self._snapshot.sources.values()]
        real += [leaf if torch.is_tensor(leaf) else as_tensor(leaf) for leaf in self._call.leaves]
        kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in real]
        with FakeTensorMode():
            fakes = tuple(torch.empty(s, dtype=dtype, device=device) for s, dtype, device in kinds)
        with _without_stack_traces():
            program = torch.export.export(_Function(self._forward), fakes, strict=False)
        return self._capture(graphs.functional(program, bool(self._call.autocast)))

    def _forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names = self._snapshot.sources
        return self._replay(dict(zip(names, tensors, strict=False)), tensors[len(names) :])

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
        conditions = sorted(self._replay.conditions, key=repr)
        capture = Capture(
            fingerprint=graphs.fingerprint(graph),
            peak_bytes=graphs.peak_bytes(graph),
            inputs=[positions[node] for node in nodes if node in positions],
            conditions=conditions,
            outcomes=[condition.outcome(self._call.leaves) for condition in conditions],
            structure=self._replay.structure,
            outputs=[
                (list(value.shape), str(value.dtype).removeprefix("torch.")) for value in values
            ],
            constants={c.version: c for c in constants if c.version in graph.weights},
        )
        return capture, graph


def _constant(value: Any) -> Constant:
    tensor = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return Constant(f"constant {digest(repr(version(tensor)))}", tensor)


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Nothing reads them, and they take a fifth of the time. torch 2.8 ignores the switch."""
    before = getattr(fx_config, "do_not_emit_stack_traces", False)
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before
