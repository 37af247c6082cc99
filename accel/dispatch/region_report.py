"""What a component's record says of its calls in regions."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from accel.dispatch.executor import RISING
from accel.dispatch.flop_counter import FlopCounter, Shares
from accel.dispatch.records import Record
from accel.support.lru import LruCache


@dataclass
class Division:
    """How one call was divided."""

    divided: dict[str, str]
    counter: FlopCounter | None
    compiled: dict[str, Record] = field(default_factory=dict)
    flops: int = 0  # In regions.
    library_flops: float = 0.0  # Those of them that their builds hand to PyTorch.

    def note_compiled(self, name: str, part: Record, flops: int) -> None:
        self.compiled[name] = part
        self.flops += flops
        self.library_flops += flops * (part.library_share or 0.0)


class Reporter:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._calls: Counter[str] = Counter()  # By why the component was not compiled whole.
        # By the reasons for which a call's modules ran in Python.
        self._shares: LruCache[Shares] = LruCache(256)
        self._latest = Shares(0.0, 0.0)

    def note_whole_call(self) -> None:
        if self._record.divided:
            self._record.regions, self._record.divided = [], {}

    def begin(self, reason: str) -> Division:
        self._calls[reason] += 1
        # Counting slows every operator, so it is done in calls 1, 2, 4, 8 and so on.
        counter = FlopCounter() if self._calls[reason].bit_count() == 1 else None
        return Division({"": reason}, counter)

    def collect(self, part: Record) -> None:
        """Move a region's counts to the component."""
        total = self._record
        total.builds += part.builds
        total.cache_hits += part.cache_hits
        total.guard_seconds += part.guard_seconds
        total.artifacts += [folder for folder in part.artifacts if folder not in total.artifacts]
        part.builds, part.cache_hits, part.guard_seconds, part.artifacts = 0, 0, 0.0, []

    def end(self, call: Division) -> bool:
        """Return whether most of the call's products ran compiled."""
        self._report(call, shares := self._shares_of(call))
        return bool(call.compiled) and shares.between <= 0.5

    def _shares_of(self, call: Division) -> Shares:
        """A call that was not counted has those of the last that was divided for like reasons."""
        reasons, counter = frozenset(call.divided.values()), call.counter
        if counter and (total := call.flops + counter.total):
            between = counter.total / total
            self._latest = Shares(between, between + call.library_flops / total)
            return self._shares.keep(reasons, self._latest)
        if not counter and reasons not in self._shares:
            self._calls[call.divided[""]] = 0  # Counting starts anew.
        return self._shares.fetch(reasons, lambda: self._latest)

    def _report(self, call: Division, shares: Shares) -> None:
        record, parts = self._record, call.compiled.values()
        record.regions, record.divided = list(call.compiled), call.divided
        if not parts:
            return
        record.precision = max((part.precision for part in parts), key=RISING.index)
        record.error = max((part.error for part in parts if part.error is not None), default=None)
        has_kernels = any(part.library_share is not None for part in parts)
        record.library_share = shares.in_libraries if has_kernels else None
        record.lossy = [_path(name, x) for name, part in call.compiled.items() for x in part.lossy]
        record.moved = {
            _path(name, layer): form
            for name, part in call.compiled.items()
            for layer, form in part.moved.items()
        }


def _path(region: str, layer: str) -> str:
    """The name within the component of what a region calls "", "to_q" or "(attention)"."""
    if region.endswith(")"):  # It is one product.
        return region
    return f"{region} {layer}".rstrip() if layer[:1] in ("", "(") else f"{region}.{layer}"
