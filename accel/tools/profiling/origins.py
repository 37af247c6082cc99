"""Finding the module that a compiled operator came from, by the weights that it reads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch._C._profiler import _TensorMetadata

from accel.tools.profiling.spans import is_pytorchs


def weights_read(results: Any, components: Iterable[nn.Module]) -> dict[int, str]:
    """Map the id of each outermost operator that reads a weight in place to that weight's name."""
    # `data_ptr` would count as a write, after which the guard has to read the weight again.
    names = {
        torch._C._data_address(tensor): name  # type: ignore[attr-defined]
        for component in components
        for name, tensor in component.named_parameters()
        if type(tensor) is nn.Parameter and tensor.layout is torch.strided and not tensor.is_meta
    }
    found, waiting = {}, list(results.experimental_event_tree())
    while waiting:
        event = waiting.pop()
        if not is_pytorchs(event.name):
            waiting += event.children
            continue
        for each in getattr(event.extra_fields, "inputs", ()):
            if isinstance(each, _TensorMetadata) and each.storage_data_ptr in names:
                found[event.correlation_id] = names[each.storage_data_ptr]
                break
    return found


def modules_of(weights: Sequence[Sequence[str]]) -> list[str]:
    """Given the weights that each of a call's operators reads, return each one's module.

    One that reads none gets the smallest module that holds its neighbours on both sides.
    """
    owners = [[name.rpartition(".")[0] for name in names] for names in weights]
    # Layers from all over a model may have been merged into one product.
    known = [_common_parent(paths) or paths[0] if paths else "" for paths in owners]
    before, after = _forward_filled(known), _forward_filled(known[::-1])[::-1]
    return list(map(functools.cache(_common_parent), zip(before, after, strict=True)))


def _forward_filled(paths: list[str]) -> list[str]:
    """Fill each gap with the last path before it."""
    last = ""
    return [last := path or last for path in paths]


def _common_parent(paths: Sequence[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
