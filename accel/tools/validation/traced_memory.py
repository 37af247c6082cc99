"""Traces a large call first, or a decoder would run out of memory only after the last step."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from accel.dispatch import admission
from accel.dispatch.contexts import CallContext
from accel.dispatch.lookup import Captures
from accel.errors import AccelError
from accel.model.components import find_components, is_language_model, is_pipeline, main_device
from accel.store import Store
from accel.support import memory
from accel.tools.survey import survey
from accel.tools.validation import sizes

# A trace takes seconds, so a call that fits at twice what SD 1.5's decoder needs gets none.
_BYTES_PER_PIXEL = 8192
_INPUT_BYTES_PER_PIXEL = 3 * 4
# A build needs about half of what eager does.
_SAVED_BY_A_BUILD = 2
_STEPS = 4


def require_memory(model: Any, examples: Iterable[Mapping[str, Any]], compiled: bool) -> None:
    """For the largest of the examples, which `require_sensible` has passed."""
    if is_language_model(model) or main_device(find_components(model).values()).type != "cpu":
        return
    example = max(examples, key=lambda each: _pixels(model, each))
    if _pixels(model, example) * _BYTES_PER_PIXEL <= memory.free_bytes():
        return
    if is_pipeline(model) and "num_inference_steps" in example:
        example = {**example, "num_inference_steps": _STEPS}
    seen = set()

    def check(context: CallContext) -> None:
        if context.description not in seen:
            seen.add(context.description)
            Captures().find(context)
            for_a_build = context.capture.peak_bytes // _SAVED_BY_A_BUILD
            if not compiled or for_a_build > memory.free_bytes():
                admission.require_to_fall_back(context)

    with tempfile.TemporaryDirectory() as folder:
        try:
            survey(model, example, None, Store(folder), check)
        except admission.InsufficientMemoryError:
            raise
        except AccelError:  # What cannot be traced may still run, and if not, raises its own error.
            return


def _pixels(model: Any, example: Mapping[str, Any]) -> int:
    if not is_pipeline(model):
        return sizes.input_bytes(example) // _INPUT_BYTES_PER_PIXEL
    count, width, height = sizes.pictures_of(model, example)
    return count * width * height
