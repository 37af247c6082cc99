"""One run of a call on fake tensors, under an observer."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from accel import sizes
from accel.capture import graphs
from accel.capture.call import Call
from accel.capture.captures import Capture, Opening, Premises, outcomes_of, sized_facts
from accel.capture.memos import Memos
from accel.capture.numbers import as_tensor
from accel.capture.observer import Observer
from accel.capture.operators import StandIns
from accel.capture.placement import Owner, Placement, placements
from accel.capture.recorder import Recorder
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
# For each size that is to stay open, the axes that have it, each after its tensor's number.
Axes = Sequence[Sequence[tuple[int, int]]]


@dataclass
class Lessons:
    """What earlier attempts have found out about a call."""

    symbolic: bool
    open_axes: Axes = ()
    records_gradients: bool = False
    keeps_strides: bool = True
    held: dict[int, Tensor] = field(default_factory=dict)  # Real tensors that it reaches, by `id`.
    originals: frozenset[int] = frozenset()  # Layers that must not be copied, by `id`.
    may_fill: bool = True  # Whether it may still miss an `lru_cache`.
    failed_imports: set[str] = field(default_factory=set)

    @property
    def summary(self) -> object:
        return self.symbolic, self.records_gradients, len(self.held), self.originals


class Attempt:
    """Creating one runs the trace.

    The recorded graph takes the weights, then the tensors that the code holds in lists, closures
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
        self._symbols, self._shapes = _open_shapes(call, lessons.open_axes)
        self._recorder = Recorder(self._symbols[0].node.shape_env if self._symbols else None)
        self.observer.has_open_sizes = bool(self._symbols)
        self._results: Sequence[Tensor] = ()
        try:
            with _plain_modes(lessons.records_gradients):
                self._results = self._context.run(self._record)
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

    def _record(self) -> Sequence[Tensor]:
        recorder, shapes = self._recorder, iter(self._shapes)
        first_leaf = len(self._real) - len(self._call.leaves)
        fakes = []
        for number, real in enumerate(self._real):
            is_given = number >= first_leaf and real is self._call.leaves[number - first_leaf]
            strides = unusual_strides(real) if self.has_strides else None
            fakes.append(recorder.add_input(real, strides, next(shapes) if is_given else ()))
        with recorder.recording():
            results = self._forward(*fakes)
        recorder.finish(results)
        return results

    def _forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for tensor, real in zip(tensors, self._real, strict=True):
            vars(tensor).update(vars(real), _is_param=isinstance(real, nn.Parameter))
        switches = _switches()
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
        befores = dict(zip(map(id, tensors), attributes, strict=True))
        for tensor in (*tensors, *results):
            self._require_same_attributes(tensor, befores.get(id(tensor), {}))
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
        recorded, made = self._recorder.graph, self._recorder.constants
        graphs.require_nothing_lost(recorded)
        # A trace copies the memory that `torch.from_numpy` shares.
        if footprint.has_arrays and self._recorder.exposes_a_constant(self._results):
            raise UnsupportedError("it changes or returns a tensor that may be a NumPy array's")
        if self.has_strides:
            graphs.for_any_strides(recorded)
        placeholders = recorded.find_nodes(op="placeholder")
        constants = [Tracked(f"constant {digest(repr(version(x)))}", x) for x in made.values()]
        held = [footprint.names[id(tensor)] for tensor in self._held]
        owners: list[Owner] = [*self._snapshot.sources, *held, *range(len(self._call.leaves))]
        named = dict(zip(placeholders, [*owners, *(x.version for x in constants)], strict=True))
        read = {name for node, name in named.items() if node.users}
        nodes = graphs.live_nodes(recorded)
        used = {node: named[node] for node in nodes if node in named}
        weights = {node: name for node, name in used.items() if type(name) is str}
        graph = graphs.assemble(nodes, weights, self._symbols)
        facts = sizes.dumps(self._sized_facts(graph, owners))
        fingerprint, opening = graphs.fingerprint(graph), None
        if self._symbols:
            shapes = [[_name(size) for size in shape] for shape in self._shapes]
            opening = Opening(shapes, sizes.conditions(self._symbols[0]), facts, fingerprint)
        examples = {str(_name(each)): sizes.example(each) for each in self._symbols}
        capture = Capture(
            **sized_facts(**sizes.loads(facts, examples)),
            premises=premises,
            fingerprint=fingerprint,
            opening=opening,
            inputs=[position for position in used.values() if type(position) is int],
            changed=self.replay.changed,
            held=[name for name in held if name in graph.weights],
            constants={str(x.version): x for x in constants if x.version in graph.weights},
            normed=[n for n, (name, *_) in enumerate(self._snapshot.normed) if name in read],
        )
        return capture, graph

    def _sized_facts(self, graph: Graph, owners: Sequence[Owner]) -> dict[str, Any]:
        return dict(
            memory_levels=graphs.memory_levels(graph),
            result_sizes=graphs.result_sizes(graph),
            flops=graphs.count_flops(graph),
            structure=self.replay.structure,
            outputs=[
                (list(result.shape), str(result.dtype).removeprefix("torch."))
                for result in self._results[: len(self._placements)]
            ],
            placements=[
                each._replace(owner=None if each.owner is None else owners[int(each.owner)])
                for each in self._placements
            ],
        )


def _open_shapes(call: Call, axes: Axes) -> tuple[tuple[torch.SymInt, ...], list[list[Any]]]:
    """The symbols, and the shapes of the call's tensors with them in place."""
    shapes: list[list[Any]] = [list(shape) for shape in call.shapes]
    if not axes:
        return (), shapes
    known = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    symbols = []
    for count, places in enumerate(axes):
        symbols.append(sizes.symbol(known, f"size{count}", shapes[places[0][0]][places[0][1]]))
        for number, axis in places:
            shapes[number][axis] = symbols[-1]
    return tuple(symbols), shapes


def _name(size: Any) -> int | str:
    """A symbol's own, though the trace may have found that it equals something else."""
    return size if type(size) is int else str(size.node._expr)


def _switches() -> list[object]:
    return [read() for read in ambient.SWITCHES.values()]


@contextlib.contextmanager
def _plain_modes(records_gradients: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(records_gradients):
        yield
