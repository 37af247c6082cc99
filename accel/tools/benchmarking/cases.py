"""The calls that are measured: each example, at each point of the sweep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from accel.dispatch.rehearsal import required_examples
from accel.errors import AccelError

_SWEEP = '{"batch_size": [1, 4], ("width", "height"): [(512, 512), (512, 768)]}'


@dataclass(frozen=True)
class Case:
    label: str
    example: Mapping[str, Any]

    @property
    def description(self) -> dict[str, Any]:
        return describe(self.example)


def describe(value: Any) -> Any:
    """Describe arguments in JSON's terms."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{'x'.join(map(str, value.shape))}]"
    if isinstance(value, torch.Generator):
        return f"seed {value.initial_seed()}"
    if isinstance(value, np.integer | np.floating | np.bool_):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): describe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, str):  # JSON and CSV cannot hold half of a surrogate pair.
        return value.encode(errors="replace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if isinstance(value, int | None) else type(value).__name__


def find_cases(model: Any, example: object, sweep: object, labels: object) -> list[Case]:
    examples = required_examples(model, {} if example is None and sweep is not None else example)
    if labels is None:
        labels = distinguish(examples)
    elif not isinstance(labels, list | tuple) or len(labels) != len(examples):
        raise AccelError(f"labels must be a list of {len(examples)} names, one for each example.")
    points = _points(sweep)
    cases: dict[str, Case] = {}
    for label, each in zip(labels, examples, strict=True):
        for at, point in zip(distinguish(points), points, strict=True):
            name = unique(describe(", ".join(filter(None, [str(label), at]))) or "example", cases)
            cases[name] = Case(name, {**each, **point})
    return list(cases.values())


def distinguish(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name each by the values that are not the same in all."""
    descriptions = list(map(describe, settings))
    return [
        ", ".join(
            str(value) if key == "prompt" else f"{key}={value}"
            for key, value in each.items()
            if any(other.get(key) != value for other in descriptions)
        )
        for each in descriptions
    ]


def unique(name: str, taken: Mapping[str, object]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _points(sweep: object) -> list[dict[str, Any]]:
    mistake = AccelError(f"sweep must map keywords to lists of values, as in {_SWEEP}.")
    if not isinstance(sweep, Mapping | None):
        raise mistake
    axes = []
    for key, values in (sweep or {}).items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise mistake
        try:
            together = isinstance(key, tuple)
            axis = [dict(zip(key, v, strict=True)) if together else {key: v} for v in values]
        except (TypeError, ValueError):
            raise mistake from None
        if not axis:
            raise mistake
        axes.append(axis)
    return [
        {key: value for part in point for key, value in part.items()}
        for point in itertools.product(*axes)
    ]
