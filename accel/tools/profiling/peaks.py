"""The machine's peak in an arithmetic: the best rate that a large matrix product reaches in it."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from accel import api
from accel.dispatch.configuration import Configuration
from accel.errors import AccelError
from accel.model import calling
from accel.protocol import Precision
from accel.support.timing import timed
from accel.tools.profiling.marks import Marks
from accel.tools.profiling.recording import record
from accel.tools.profiling.rows import Row
from accel.tools.profiling.spans import is_pytorchs, tree

_DTYPES = {
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
# What makes a backend use an arithmetic. A model at "int8" has 16-bit rows too.
_PRECISIONS: dict[str, Precision] = {"fp32": "fp32", "int8": "int8"}
# Sizes grow only while a product is quick, since a processor may emulate a dtype.
_SIDES = {"cpu": (96, 256, 768, 1536), "cuda": (1024, 4096)}
_LONG_CALL_SECONDS, _SECONDS_PER_SIZE = 0.004, 0.08
_ROWS, _DEPTH, _COLUMNS, _LAYER_CALLS = 192, 1024, 2048, 100


def measure(
    rows: Sequence[Row], compiled: Mapping[str, Configuration], device: torch.device
) -> dict[str, float]:
    """Return FLOPs a second, for each arithmetic of the rows' that can be measured.

    Where a backend has kernels of its own, its product counts beside PyTorch's, which has none in
    integers. So do those kernels' rows, since they state what they executed.
    """
    in_pytorch = functools.cache(functools.partial(_of_pytorch, device))
    peaks = {}
    with calling.same_random_streams(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for arithmetic in sorted({row.arithmetic for row in rows} - {""}):
            own = [r for r in rows if r.arithmetic == arithmetic and not is_pytorchs(r.operator)]
            rates = []
            configs = (compiled[r.component] for r in own if r.component in compiled)
            if config := next(configs, None):
                rates.append(_of_backend(config, arithmetic, device))
            if dtype := _DTYPES.get(arithmetic):
                rates.append(in_pytorch(dtype))
                if dtype.itemsize == 2:  # A kernel is free to widen its operands.
                    rates.append(in_pytorch(torch.float32))
            if any(rates):
                seen = (row.executed_flops / row.seconds for row in own if row.seconds)
                peaks[arithmetic] = max([*rates, *seen])
    return peaks


class _Product(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # A large result would need fresh pages, and their faults would count as the kernel's.
        return super().forward(x)[:1]


def _of_pytorch(device: torch.device, dtype: torch.dtype) -> float:
    best = 0.0
    for side in _SIDES.get(device.type, ()):
        x, y, out = torch.randn(3, side, side, device=device).to(dtype)
        product = functools.partial(torch.mm, x, y, out=out)
        end = time.perf_counter() + _SECONDS_PER_SIZE
        _, seconds = timed(product, device)
        while time.perf_counter() < end:
            seconds = min(seconds, timed(product, device)[1])
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_CALL_SECONDS:
            break
    return best


def _of_backend(config: Configuration, arithmetic: str, device: torch.device) -> float:
    """Compile one linear layer, and time its kernel alone. The store keeps the build."""
    if device.type != "cpu":
        return 0.0  # On a GPU, the vendor's library gives the peak.
    layer = _Product(_DEPTH, _COLUMNS, device=device, dtype=torch.float32).eval()
    x = torch.randn(_ROWS, _DEPTH, device=device, dtype=torch.float32)
    try:
        api.compile(
            layer,
            config.backend_name,
            config.target,
            precision=_PRECISIONS.get(arithmetic, "auto"),
            work_dir=config.store.work_dir,
            strict=True,
        )(x)
        marks = Marks(layer, {})
        recording = record(lambda: all(len(layer(x)) for _ in range(_LAYER_CALLS)), marks, device)
    except AccelError:
        return 0.0
    finally:
        api.restore(layer)
    rates = (
        facts.get("flops", 0) * 1e9 / (span.end - span.start)
        for span in tree(recording.results.events(), marks.places, marks.whole).walk()
        if (facts := span.event.kwinputs()).get("arithmetic") == arithmetic
    )
    return max(rates, default=0.0)
