"""Runs one step's kernel: ours, or PyTorch's in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...runtime.layout import broadcast_strides
from ...runtime.plan import Plan
from . import driver, library_kernels
from .device import Place
from .image import SUFFIX
from .session import Workspace


class Launcher:
    """`attrs` are a step's, and `places` those of its arguments and then of its result."""

    def __init__(self, plan: Plan, kernels: Path, workspace: Workspace) -> None:
        self._workspace, self._device = workspace, workspace.device
        launches = [step.attrs for step in plan.steps if step.op == "kernel"]
        launches += [each["library"].get("then", {}) for each in launches if each.get("library")]
        shared = {each["symbol"]: each["shared_bytes"] for each in launches if "symbol" in each}
        self._functions = {
            symbol: self._device.context.function(
                symbol, (kernels / f"{symbol}{SUFFIX}").read_bytes(), size
            )
            for symbol, size in shared.items()
        }
        self.scratch_bytes = max((each.get("scratch_bytes", 0) for each in launches), default=0)

    def ours(self, attrs: Mapping[str, Any], places: Sequence[Place]) -> None:
        strides = [n for p in places for n in broadcast_strides(p.shape, p.strides)[:2]]
        addresses, scratch = [place.address for place in places], self._workspace.scratch
        assert scratch is not None
        driver.launch(
            self._functions[attrs["symbol"]],
            attrs["blocks"],
            attrs["threads"],
            attrs["shared_bytes"],
            self._device.stream(),
            [*addresses, scratch.data_ptr()] if attrs["scratch_bytes"] else addresses,
            [*attrs["numbers"], *strides],
        )

    def theirs(self, attrs: Mapping[str, Any], places: Sequence[Place]) -> None:
        form, device, (*args, out) = attrs["library"], self._device, places
        if form["op"] == "attention":
            device.write(out, library_kernels.attention([*map(device.read, args)], form))
            return
        product = library_kernels.layer(device.read(args[0]), device.read(args[1]), form)
        memory, (_, pixels, width) = device.adopt(product), product.shape
        strides = pixels * width, width, 1
        parts = [
            Place(memory, at * product.itemsize, product.dtype, out.shape, strides)
            for at in range(0, width, form["columns"])
        ]
        self.ours(form["then"], [*args[2:], *parts, out])
