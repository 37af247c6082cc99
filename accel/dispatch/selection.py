"""Chooses the lossy layers that a model tolerates, by trials on a real call.

The layers' roundings are unrelated, so their squared errors add up. A trial leaves one group of
them lossy and measures its part. The layers that save the most for their error are kept.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from accel.capture.call import forward
from accel.dispatch.contexts import CallContext
from accel.protocol import Executable, LossyLayer, Noise

# Shares of the check's limit. A choice aims at the first, and is made again when a check is over
# the second. The rest is for other inputs, which can raise a trained model's error by half.
AIM, MOST = 0.55, 0.65
# A check vouches for a call while its error, times the `growth` of the noise, is under this share.
VOUCHED = 0.7
# A language model's step also meets the errors that earlier steps left in the cache.
STEP_SHARE = 0.5
# Those of a call that is waiting for its result.
TRIALS = 16
_MOST_KINDS, _PIECES = 8, 4
# For a layer that has measured none.
_USUAL_NOISE = 1e-2

# The error with these moves.
Measure = Callable[[Mapping[str, str]], float]


def limit_for(context: CallContext, allowed: float) -> float:
    """What the shares above are taken of, given the check's limit."""
    return allowed if context.call.entry is forward else allowed * STEP_SHARE


def lossy_layers(executable: Executable) -> dict[str, LossyLayer]:
    """By their first names. A layer that is used twice counts once."""
    layers: dict[str, LossyLayer] = {}
    for layer in getattr(executable, "lossy", ()):
        earlier = layers.get(layer.name)
        layers[layer.name] = LossyLayer(
            layer.moves, layer.saving + (earlier.saving if earlier else 0)
        )
    return layers


def noises_of(executable: Executable) -> dict[str, Noise]:
    """Those of the last call, likewise."""
    noises: dict[str, Noise] = {}
    if layers := getattr(executable, "lossy", ()):
        for layer, noise in zip(layers, executable.noises, strict=True):  # type: ignore[attr-defined]
            relative, absolute = map(math.hypot, noise, noises.get(layer.name, (0.0, 0.0)))
            noises[layer.name] = relative, absolute
    return noises


def moves_keeping(layers: Mapping[str, LossyLayer], kept: Collection[str]) -> dict[str, str]:
    moved = (layer for name, layer in layers.items() if name not in kept)
    return {name: form for layer in moved for name, form in layer.moves.items()}


@dataclass(frozen=True)
class Errors:
    """Squared errors on one call: what each lossy layer adds, and what they may add together."""

    added: dict[str, float]
    room: float


class Trials:
    """On one call, which the executable has just run."""

    def __init__(self, executable: Executable, measure: Measure, allowed: float) -> None:
        self.layers, self._noises = lossy_layers(executable), noises_of(executable)
        self._measure, self._allowed = measure, allowed
        self._floor = measure(moves_keeping(self.layers, ())) ** 2
        self._room = (AIM * allowed) ** 2 - self._floor

    def errors(self, may_try: Callable[[int], bool]) -> Errors:
        """Try each kind of layer, and split the worst group while `may_try` so many in all."""
        if not self._room > 0:
            return Errors(dict.fromkeys(self.layers, math.inf), 0.0)
        groups = {group: self._added_by(group) for group in self._kinds()}
        tried = len(groups)
        while divisible := [group for group in groups if len(group) > 1]:
            worst = max(divisible, key=groups.__getitem__)
            size = math.ceil(len(worst) / _PIECES)
            pieces = [worst[at : at + size] for at in range(0, len(worst), size)]
            if sum(groups.values()) <= self._room or not may_try(tried := tried + len(pieces)):
                break
            del groups[worst]
            groups |= {piece: self._added_by(piece) for piece in pieces}
        added: dict[str, float] = {}
        for group, error in groups.items():
            shares = [(self._noises[name][0] or _USUAL_NOISE) ** 2 for name in group]
            added |= {name: error * x / sum(shares) for name, x in zip(group, shares, strict=True)}
        return Errors(added, self._room)

    def choose(self) -> dict[str, str]:
        """The moves that bring this call's error to the aim, or as near as they can."""
        errors = self.errors(lambda tried: tried <= TRIALS)
        while kept := most_within(self.layers, [errors]):
            added = self._added_by(kept)
            if added + self._floor <= ((AIM + MOST) / 2 * self._allowed) ** 2:
                break
            expected = sum(errors.added[name] for name in kept)
            errors = Errors(errors.added, expected * max(self._room / added, 0.5))
        return moves_keeping(self.layers, kept)

    def _added_by(self, kept: Collection[str]) -> float:
        """Never 0, so that less room always means fewer layers."""
        added = self._measure(moves_keeping(self.layers, kept)) ** 2 - self._floor
        return max(added, self._room * 1e-6)

    def _kinds(self) -> list[tuple[str, ...]]:
        """Layers whose names differ only in their blocks' numbers. The least kinds count as one."""
        kinds = defaultdict(list)
        for name in self.layers:
            kinds[re.sub(r"\b\d+\b", "", name)].append(name)
        ranked = sorted(kinds.values(), key=lambda names: -saving_of(self.layers, names))
        rest = [name for names in ranked[_MOST_KINDS - 1 :] for name in names]
        return [tuple(names) for names in (*ranked[: _MOST_KINDS - 1], rest) if names]


def saving_of(layers: Mapping[str, LossyLayer], names: Iterable[str]) -> int:
    return sum(layers[name].saving for name in names)


def most_within(layers: Mapping[str, LossyLayer], calls: Sequence[Errors]) -> list[str]:
    """The layers that save the most, and leave every call within its room."""

    def cost(name: str) -> float:
        shares = (call.added.get(name, 0.0) / (call.room or 1.0) for call in calls)
        return sum(shares) / max(layers[name].saving, 1)

    kept, rooms = [], [call.room for call in calls]
    for name in sorted(layers, key=cost):
        left = [room - call.added.get(name, 0.0) for room, call in zip(rooms, calls, strict=True)]
        if min(left) >= 0:
            kept.append(name)
            rooms = left
    return kept


def growth(checked: Mapping[str, Noise], noises: Mapping[str, Noise]) -> float:
    """How many times noisier a call is than a checked one, on average or in its worst layers.

    The absolute noise counts too, since a softmax turns that into a relative error.
    """
    if not noises.keys() <= checked.keys():
        return math.inf
    pairs = [(noise, checked[name]) for name, noise in noises.items() if noise[0]]
    if not all(all(then) for _, then in pairs):
        return math.inf
    if not pairs:
        return 1.0
    ratios = ([now[at] / then[at] for now, then in pairs] for at in (0, 1))
    average = max(math.hypot(*each) for each in ratios) / math.sqrt(len(pairs))
    now, then = (math.hypot(*(noise[0] for noise in each)) for each in zip(*pairs, strict=True))
    return max(average, now / then)
