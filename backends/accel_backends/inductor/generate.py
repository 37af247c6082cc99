"""Has Inductor write the code for a piece. Its settings and cache folder last only that long."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from accel.protocol import tracing

from ..shared import source
from ..shared.nodes import memory_order
from ..shared.passes import plain_mode
from .pieces import Piece

_ALWAYS = {
    # The store is the cache, and the weights are never part of a build.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "freezing": False,
    # The result is Python source, which we load and whose inputs we lay out.
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    "graph_partition": False,
    "benchmark_harness": False,
    "size_asserts": False,
    "comprehensive_padding": False,
    "compile_threads": 1,
    # The trial compilation takes seconds, and the real one fails as clearly.
    "cpp.vec_isa_ok": True,
}
# Below this many elements, waking threads takes longer than the work.
_PARALLEL_FROM = 2**15


class _Written(BaseException):
    """Carries the source out of Inductor, before it would compile each kernel on its own."""


@contextlib.contextmanager
def scoped(settings: Mapping[str, Any], cache: Path) -> Iterator[None]:
    folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache / "triton"}
    with tracing, config.patch({**_ALWAYS, **settings}):
        earlier = {name: os.environ.get(name) for name in folders}
        try:
            os.environ.update({name: str(folder) for name, folder in folders.items()})
            yield
        finally:
            for name, value in earlier.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value


def generate(piece: Piece, device: torch.device) -> tuple[str, dict[str, torch.Tensor]]:
    """Return Inductor's module and the constants that it names. Call it within `scoped`."""
    run, thread = source.load(piece.source, device), threading.current_thread()

    def laid_out(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(_laid_out, run(*inputs), piece.results))

    def stop(code: str) -> None:
        if threading.current_thread() is thread:
            raise _Written(code, dict(V.graph.constants))

    # With dynamic threads, a kernel stays right after `torch.set_num_threads`.
    threads = (
        {"cpp.dynamic_threads": True} if piece.largest >= _PARALLEL_FROM else {"cpp.threads": 1}
    )
    with plain_mode(device):
        with FakeTensorMode(shape_env=ShapeEnv()):
            inputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype in piece.inputs
            ]
            module = make_fx(laid_out)(*inputs)
        earlier, GraphLowering.save_output_code = GraphLowering.save_output_code, stop
        try:
            with config.patch(threads), torch._functorch.config.patch(enable_autograd_cache=False):
                compile_fx(module, inputs)
        except _Written as written:
            return written.args  # type: ignore[return-value]
        finally:
            GraphLowering.save_output_code = earlier
    raise RuntimeError("Inductor wrote no code")


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    order = memory_order(strides, tensor.shape)
    dense = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(tensor.ndim)])
