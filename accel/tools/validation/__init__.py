"""Refusing at once a call that would fail late, or for which the system would end the process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from accel.errors import AccelError
from accel.model.components import is_generation, is_pipeline
from accel.tools.validation import sizes, steps
from accel.tools.validation.traced_memory import require_memory

__all__ = ["require_count", "require_memory", "require_sensible"]

_COUNTS = (
    *("num_inference_steps", "width", "height", "batch_size", "num_images_per_prompt"),
    *("max_new_tokens", "num_beams", "num_return_sequences"),
)


def require_sensible(model: Any, example: Mapping[str, Any], most_steps: int | None = None) -> None:
    """Check the counts, steps and sizes, without calling the model."""
    if is_pipeline(model) or is_generation(model, example):
        _require_counts(example)
    if is_pipeline(model):
        steps.require_steps(model, example, most_steps)
        sizes.require_pictures(*sizes.pictures_of(model, example))
    elif is_generation(model, example):
        sizes.require_tokens(model, *sizes.tokens_of(example))
    sizes.require_bytes(sizes.input_bytes(example), "The input")


def require_count(name: str, count: object, least: int = 1) -> None:
    if type(count) is not int or not least <= count < 2**64:
        raise AccelError(f"{name} must be a whole number of at least {least}, not {count!r}.")


def _require_counts(example: Mapping[str, Any]) -> None:
    for name in _COUNTS:
        count = example.get(name)
        if isinstance(count, int | float | np.number) and not 1 <= count < 2**63:
            raise AccelError(f"{name} is out of range. Give a whole number from 1 to 2**63 - 1.")
