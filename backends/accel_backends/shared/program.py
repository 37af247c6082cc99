"""A finished graph as files, and those files as an `Executable`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from accel.errors import UnsupportedError
from accel.protocol import Weight

from . import source
from .nodes import aten, calls, is_fixed, is_foreign, may_alias, opaque, val
from .prepared import Prepared, Recipe, Value, recipe

_SOURCE, _FACTS = "program.py", "program.json"
Run = Callable[[Sequence[Any], Sequence[torch.Tensor]], list[torch.Tensor]]


def save(graph: fx.Graph, folder: Path, borrow: bool = True) -> None:
    """The program takes the prepared values and then the inputs, and does only what varies.

    With `borrow`, PyTorch's operators read large weights where they lie.
    """
    _own_results(graph)
    body = [node for node in calls(graph) if not is_fixed(node)]
    prepared = [
        node for node in graph.nodes if is_fixed(node) and not all(map(is_fixed, node.users))
    ]
    inputs = [node for node in graph.find_nodes(op="placeholder") if not is_fixed(node)]
    output = graph.output_node()
    facts = {
        "recipes": [recipe(node, borrow) for node in prepared],
        "kernels": sorted({getattr(node.target, "__name__", str(node.target)) for node in body}),
        "on_cpu": [like.is_cpu for like in output.meta["likes"]],
        "finite": [n for n, node in enumerate(inputs) if node.meta.get("must_be_finite")],
        "has_state": any(map(is_foreign, body)),
    }
    text = source.write([*prepared, *inputs], body, output.args[0])
    (folder / _SOURCE).write_text(text, encoding="utf-8")
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


def _own_results(graph: fx.Graph) -> None:
    """Copy each result that may share memory with an input, a weight or another result."""
    output, taken = graph.output_node(), set()

    def owned(node: fx.Node) -> fx.Node:
        base = node
        while may_alias(base):
            base = base.all_input_nodes[0]
        if base.op == "placeholder" or is_fixed(base) or base in taken or 0 in val(node).stride():
            node = opaque(output, val(node), aten.clone.default, node)
            node.meta["fixed"] = False
        taken.add(base)
        return node

    output.args = fx.map_arg(output.args, owned)


class Program:
    library_share = None

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        prepared: Prepared,
        functions: Mapping[str, Callable[..., Any]] = {},
    ) -> None:
        facts = json.loads((folder / _FACTS).read_bytes())
        self.kernels, self.has_state = frozenset(facts["kernels"]), facts["has_state"]
        run = source.load((folder / _SOURCE).read_text(encoding="utf-8"), device, functions)
        self.run: Run = lambda values, inputs: run(*values, *inputs)
        self._prepared, self._recipes = prepared, [Recipe(*each) for each in facts["recipes"]]
        self._values: list[Value] = []
        self._device, self._on_cpu = device, facts["on_cpu"]
        self._finite: list[int] = facts["finite"]

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if not all(math.isfinite(inputs[n].sum(dtype=torch.float32)) for n in self._finite):
            raise UnsupportedError("an input is not finite, which a fused ReLU would hide")
        with self._prepared.lock:
            for each in self._recipes[len(self._values) :]:
                self._values.append(self._prepared.get(each, self._device, weights))
            self._prepared.refresh(self._values, weights)
            values = [value.read(weights) for value in self._values]
        results = self.run(values, [x.to(self._device).contiguous() for x in inputs])
        return [x.cpu() if on_cpu else x for x, on_cpu in zip(results, self._on_cpu, strict=True)]
