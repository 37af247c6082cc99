"""One run of `torch.export` over a call, under an observer."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import config as fx_config

from accel.capture import graphs
from accel.capture.call import Call
from accel.capture.captures import Capture, Premises, outcomes_of
from accel.capture.memos import Memos
from accel.capture.numbers import as_tensor
from accel.capture.observer import Observer
from accel.capture.operators import StandIns
from accel.capture.placement import Owner, Placement, placements
from accel.capture.replay import Replay
from accel.errors import UnsupportedError
from accel.guard import ambient
from accel.guard.follow import Follower
from accel.guard.footprint import Footprint
from accel.guard.reads import Reads
from accel.guard.snapshot import Snapshot
from accel.guard.versions import Tracked, unusual_strides, version
from accel.guard.watch import Change
from accel.protocol import Graph
from accel.store import digest

_FAKE_ATTRIBUTES = frozenset(
    {"constant", "fake_device", "fake_mode", "pytype", "real_tensor", "dispatch_keys"}
)


@dataclass
class Lessons:
    """What earlier attempts have found out about a call."""

    symbolic: bool
    records_gradients: bool = False
    keeps_strides: bool = True
    held: dict[int, Tensor] = field(default_factory=dict)  # Real tensors that it reaches, by `id`.
    originals: frozenset[int] = frozenset()  # Layers that must not be copied, by `id`.
    may_fill: bool = True  # Whether it may still miss an `lru_cache`.
    failed_imports: set[str] = field(default_factory=set)

    @property
    def summary(self) -> object:
        return self.symbolic, self.records_gradients, len(self.held), self.originals


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self._function(*tensors)


class Attempt:
    """Creating one runs the trace.

    The exported function takes the weights, then the tensors that the code holds in lists, closures
    or globals, and then one tensor for each of the call's leaves.
    """

    def __init__(self, snapshot: Snapshot, call: Call, lessons: Lessons) -> None:
        self._snapshot, self._call = snapshot, call
        self._held = list(lessons.held.values())
        follower = Follower(snapshot.describer)
        memos = Memos(follower, lessons.originals, lessons.may_fill)
        self.observer = Observer(follower, memos, lessons.failed_imports)
        self.replay = Replay(snapshot, call, lessons.symbolic, lessons.originals)
        self.error: Exception | None = None
        self._placements: list[Placement] = []
        self._real = [source.tensor for source in snapshot.sources.values()] + self._held
        self._real += [leaf if torch.is_tensor(leaf) else as_tensor(leaf) for leaf in call.leaves]
        self.has_strides = lessons.keeps_strides and any(map(unusual_strides, self._real))
        self._context = contextvars.copy_context()  # A variable that is set cannot be unset.
        try:
            with _plain_modes(lessons.records_gradients), _without_stack_traces():
                arguments = _Function(self._forward), _fakes(self._real, self.has_strides)
                self._program = self._context.run(torch.export.export, *arguments, strict=False)
        except Exception as error:
            self.error = self.observer.failure or error
        except BaseException:  # Such as Ctrl-C.
            self.undo()
            raise

    @functools.cached_property
    def changes(self) -> dict[object, Change]:
        """What has happened to the state that it reached, up to when this is first read."""
        # A stored capture's key holds the layers' state from before the call, so that must stay.
        of_layers = self._context.run(self._snapshot.watch.changes).items()
        kept = {key: change._replace(fills_cache=False) for key, change in of_layers}
        return self._context.run(self.observer.follower.describer.watch.changes) | kept

    def undo(self) -> None:
        for change in self.changes.values():
            change.undo()

    @property
    def reads(self) -> Reads:
        return self.observer.follower.reads

    def reached(self) -> dict[int, Tensor]:
        """The real tensors that it has used, or that an input may have been compared with."""
        found = {id(tensor): tensor for tensor in self.observer.follower.describer.tensors}
        wanted = (*self.replay.operators.unexpected, *self._call.firsts)
        return {number: found[number] for number in wanted if number in found}

    def compared_layers(self) -> set[int]:
        """The copied layers whose identity matters: reached another way too, or a cache's key."""
        has_seen, keys = self.observer.follower.describer.has_seen, self.observer.memos.traced_keys
        return {
            id(layer.module)
            for layer, copy in self.replay.copies.items()
            if has_seen(layer.module) or any(copy is key for key in keys)
        }

    def premises(self) -> tuple[Premises, Footprint]:
        reads, conditions = self.reads, sorted(self.replay.conditions, key=repr)
        footprint = Footprint(self._snapshot.describer, reads)
        outcomes = outcomes_of(conditions, self._call, self._snapshot, footprint)
        premises = Premises(reads, footprint.digest, conditions, outcomes)
        self._snapshot.footprints[premises] = footprint
        return premises, footprint

    def _forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for tensor, real in zip(tensors, self._real, strict=True):
            vars(tensor).update(vars(real), _is_param=isinstance(real, nn.Parameter))
        versions, switches = [x._version for x in tensors], _switches()
        attributes = [vars(x).copy() for x in tensors]
        weights = dict(zip(self._snapshot.sources, tensors, strict=False))
        held = dict(zip(map(id, self._held), tensors[len(weights) :], strict=False))
        inputs = tensors[len(weights) + len(held) :]

        def stand_in(leaf: Any, own: Tensor) -> Tensor | None:
            if not torch.is_tensor(leaf):
                return own
            if id(leaf) in held:
                return None
            name = self._snapshot.names.get(id(leaf))
            return weights[name] if name else inputs[self._call.firsts[id(leaf)]]

        stand_ins = list(map(stand_in, self._call.leaves, inputs))
        reals = dict(zip(map(id, tensors), self._real, strict=True))
        results = self.replay(weights, stand_ins, self.observer, StandIns(held, reals))
        if _switches() != switches:
            raise UnsupportedError("a call leaves one of PyTorch's switches changed")
        if [x._version for x in tensors] != versions:
            raise UnsupportedError(graphs.CHANGES_A_TENSOR)
        befores = dict(zip(map(id, tensors), attributes, strict=True))
        for tensor in (*tensors, *results):
            self._require_same_attributes(tensor, befores.get(id(tensor), {}))
        if not all(type(size) is int for result in results for size in result.shape):
            raise UnsupportedError("the size of a result depends on a tensor's values")
        owners: dict[Owner, Tensor] = dict(enumerate(tensors))
        self._placements = placements(results, owners)
        return *results, *self.replay.operators.assertions

    def _require_same_attributes(self, tensor: Tensor, before: dict[str, Any]) -> None:
        """Refuse a call that sets an attribute of a tensor. PyTorch's own on fakes are exempt."""
        after = vars(tensor)
        for name in (after.keys() | before.keys()) - _FAKE_ATTRIBUTES:
            is_users = not name.startswith("_") or name in self.reads.attributes
            if is_users and after.get(name) is not before.get(name):
                raise UnsupportedError(f"a call sets the attribute {name} of a tensor")
        if after.get("_is_param") and not before:
            raise UnsupportedError("it returns a new parameter")

    def capture(self) -> tuple[Capture, Graph]:
        premises, footprint = self.premises()
        lost = self.replay.operators.unexpected or set(map(id, self._held)) - footprint.names.keys()
        if footprint.problem or lost:
            raise UnsupportedError(footprint.problem or "it uses a tensor that accel cannot find")
        graphs.require_nothing_lost(self._program.graph, footprint.has_arrays)
        with _plain_modes(False):
            program = graphs.functional(self._program, bool(self._call.autocast))
        if self.has_strides:
            graphs.for_any_strides(program.graph)
        placeholders = program.graph.find_nodes(op="placeholder")
        constants = _constants(program, len(placeholders) - len(self._real))
        held = [footprint.names[id(tensor)] for tensor in self._held]
        owners: list[Owner] = [*self._snapshot.sources, *held, *range(len(self._call.leaves))]
        named = dict(zip(placeholders, [*(x.version for x in constants), *owners], strict=True))
        nodes = graphs.live_nodes(program.graph)
        used = {node: named[node] for node in nodes if node in named}
        graph = graphs.assemble(nodes, {n: name for n, name in used.items() if type(name) is str})
        values = [node.meta["val"] for node in nodes[-1].args[0]]  # type: ignore[union-attr]
        capture = Capture(
            premises=premises,
            fingerprint=graphs.fingerprint(graph),
            peak_bytes=graphs.peak_bytes(graph),
            flops=graphs.count_flops(graph),
            inputs=[position for position in used.values() if type(position) is int],
            structure=self.replay.structure,
            changed=self.replay.changed,
            outputs=[
                (list(value.shape), str(value.dtype).removeprefix("torch."))
                for value in values[: len(self._placements)]
            ],
            placements=[
                each._replace(owner=None if each.owner is None else owners[int(each.owner)])
                for each in self._placements
            ],
            held=[name for name in held if name in graph.weights],
            constants={str(x.version): x for x in constants if x.version in graph.weights},
        )
        return capture, graph


def _fakes(real: list[Tensor], with_strides: bool) -> tuple[Tensor, ...]:
    kinds = [(x.shape, with_strides and unusual_strides(x), x.dtype, x.device) for x in real]
    with FakeTensorMode():
        return tuple(
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if strides
            else torch.empty(shape, dtype=dtype, device=device)
            for shape, strides, dtype, device in kinds
        )


def _switches() -> list[object]:
    return [read() for read in ambient.SWITCHES.values()]


def _constants(program: ExportedProgram, count: int) -> list[Tracked]:
    constants = []
    for spec in program.graph_signature.input_specs[:count]:
        value: Any = program.constants[spec.target or ""]
        tensor = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        constants.append(Tracked(f"constant {digest(repr(version(tensor)))}", tensor))
    return constants


@contextlib.contextmanager
def _plain_modes(records_gradients: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(records_gradients):
        yield


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Nodes' stack traces are unused and take a fifth of a trace. torch 2.8 has no switch."""
    before = getattr(fx_config, "do_not_emit_stack_traces", False)
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before
