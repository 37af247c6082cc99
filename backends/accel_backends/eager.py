"""The reference backend: it runs the captured graph with PyTorch's own operators.

It gains no speed. It shows whether a fault is in the capture or in another backend, and it is the
smallest example of the protocol.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.errors import AccelError
from accel.protocol import Availability, Context, Graph, Settings, Weight

if TYPE_CHECKING:
    import torch


class EagerBackend:
    def availability(self) -> Availability:
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        return None

    def compiler(self, settings: Settings) -> EagerCompiler:
        return EagerCompiler(settings)


class EagerCompiler:
    missing_hardware = None
    takes_quantised = True

    def __init__(self, settings: Settings) -> None:
        if settings.options:
            raise AccelError(
                f"Unknown option {next(iter(settings.options))!r}. The eager backend has none."
            )
        if settings.target is not None:
            raise AccelError(
                f"The eager backend takes no target, such as {settings.target!r}. Leave it out, "
                'or use backend="tvm".'
            )
        if settings.precision == "int8":
            raise AccelError('The eager backend has no int8. Use precision "auto" or "fp32".')
        self.key = {"precision": settings.precision}

    def build(self, context: Context, folder: Path) -> None:
        (folder / "graph.txt").write_text(str(context.graph().module.graph), encoding="utf-8")

    def load(self, context: Context, folder: Path) -> EagerExecutable:
        return EagerExecutable(context.graph(), widen=self.key["precision"] == "fp32")


class EagerExecutable:
    library_share = None

    def __init__(self, graph: Graph, widen: bool) -> None:
        self._weights, self._widen = graph.weights, widen
        self._module = copy.deepcopy(graph.module)
        nodes = self._module.graph.nodes
        self.kernels = frozenset(str(node.target) for node in nodes if node.op == "call_function")
        inputs = [node.meta["val"] for node in nodes if node.op == "placeholder"]
        self._inputs = [(like.device, self._computed_in(like.dtype)) for like in inputs]
        results: Any = graph.module.graph.output_node().args[0]
        self._results = [node.meta["val"].dtype for node in results]
        for node in nodes:
            node.args = tuple(map(self._computed_in, node.args))
            node.kwargs = {name: self._computed_in(value) for name, value in node.kwargs.items()}
        self._module.recompile()

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        tensors = [*[weights[name].read() for name in self._weights], *inputs]
        results = self._module.forward(*map(_conformed, tensors, self._inputs))
        pairs = zip(results, self._results, strict=True)
        return [r.clone() if r.dtype is dtype else r.to(dtype) for r, dtype in pairs]

    def _computed_in(self, dtype: Any) -> Any:
        import torch

        is_half = dtype is torch.float16 or dtype is torch.bfloat16
        return torch.float32 if self._widen and is_half else dtype


def _conformed(tensor: torch.Tensor, kind: tuple[torch.device, torch.dtype]) -> torch.Tensor:
    if (tensor.device, tensor.dtype) != kind:  # Asking is quicker than a `to` that does nothing.
        tensor = tensor.to(*kind)
    return tensor.contiguous()  # The graph's views assume it.
