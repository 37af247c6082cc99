"""Gives results eager's strides, and the memory that eager's share with each other or with inputs.

A build returns each result as a dense tensor of its own.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accel.capture.fakes import storage_of
from accel.errors import UnsupportedError

# The position of an input among the call's leaves, or the name of a weight.
Owner = int | str


class Placement(NamedTuple):
    """Where one result lies. The results of a `group` share their memory."""

    strides: Sequence[int]
    offset: Any = 0  # A symbol, while a trace has open sizes.
    group: int | None = None
    owner: Owner | None = None
    is_owner: bool = False
    repeats: int | None = None  # An earlier result that it is the very same object as.


def placements(results: Sequence[Tensor], owners: Mapping[Owner, Tensor]) -> list[Placement]:
    """Read from a trace's fake tensors."""
    owned = {storage_of(tensor): (owner, tensor) for owner, tensor in owners.items()}
    firsts = {id(result): number for number, result in reversed(list(enumerate(results)))}
    groups: dict[int, list[int]] = {}
    for number in sorted(firsts.values()):
        groups.setdefault(storage_of(results[number]), []).append(number)

    def place(number: int, result: Tensor) -> Placement:
        strides, offset = result.stride(), result.storage_offset()
        if firsts[id(result)] != number:
            return Placement(strides, repeats=firsts[id(result)])
        owner, tensor = owned.get(storage_of(result), (None, None))
        group = [results[each] for each in groups[storage_of(result)]]
        sharers = group if tensor is None else [tensor, *group]
        if len({(each.dtype, each.is_conj(), each.is_neg()) for each in sharers}) > 1:
            raise UnsupportedError("a result shares its memory with a tensor of another dtype")
        if tensor is not None:
            return Placement(strides, offset, owner=owner, is_owner=result is tensor)
        is_dense = not result.numel() or _extent(result.shape, strides) == result.numel()
        if len(group) == 1 and is_dense:
            return Placement(strides)
        start = min(each.storage_offset() for each in group)
        return Placement(strides, offset - start, group=groups[storage_of(result)][0])

    return [place(*each) for each in enumerate(results)]


def corrections(real: Sequence[Tensor], places: Sequence[Placement]) -> list[tuple[int, list[int]]]:
    """The results whose real strides differ from the traced ones, with axes innermost first.

    Fake tensors get the strides of a few operators wrong, such as some of the norms.
    """
    found = []
    for number, (result, place) in enumerate(zip(real, places, strict=False)):
        steps = zip(result.shape, result.stride(), place.strides, strict=False)
        differs = any(size > 1 and actual != traced for size, actual, traced in steps)
        if differs and place == Placement(place.strides) and result.ndim == len(place.strides):
            found.append((number, sorted(reversed(range(result.ndim)), key=result.stride)))
    return found


def in_order(shape: Sequence[int], axes: Sequence[int]) -> Placement:
    steps = itertools.accumulate((shape[axis] for axis in axes), operator.mul, initial=1)
    return Placement([step for _, step in sorted(zip(axes, steps, strict=False))])


def placed(
    outputs: Sequence[Tensor], places: Sequence[Placement], owner_of: Callable[[Owner], Tensor]
) -> list[Tensor]:
    results: list[Tensor] = []
    shared: dict[int, Tensor] = {}
    for output, place in zip(outputs, places, strict=True):
        if place.repeats is not None:
            output = results[place.repeats]
        elif place.owner is not None:
            owner = owner_of(place.owner)
            offset = int(owner.storage_offset()) + place.offset
            output = (
                owner if place.is_owner else owner.as_strided(output.shape, place.strides, offset)
            )
        elif place.group is not None:
            if place.group not in shared:
                members = (each for each in zip(outputs, places, strict=True))
                ends = [
                    p.offset + _extent(x.shape, p.strides)
                    for x, p in members
                    if p.group == place.group
                ]
                shared[place.group] = output.new_zeros(max(ends))
            output = _copied(output, shared[place.group], place)
        elif output.stride() != tuple(place.strides):
            output = _copied(output, output.new_empty(output.numel()), place)
        results.append(output)
    return results


def _copied(values: Tensor, memory: Tensor, place: Placement) -> Tensor:
    view = memory.as_strided(values.shape, place.strides, place.offset)
    distinct = tuple(slice(None if stride else 1) for stride in place.strides)
    view[distinct].copy_(values[distinct])
    return view


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0
