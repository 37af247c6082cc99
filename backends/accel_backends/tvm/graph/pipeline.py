"""The passes, in order."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm

from ..cpu.passes import choose_kernels, mixed_precision, watch
from .passes import common_subexpressions, find_decisions, fuse, nhwc, split_norms

# A pass takes the module and its target's state.
Pass = Callable[[tvm.IRModule, Any], tvm.IRModule]
Passes = tuple[tuple[str, Pass], ...]

GRAPH_PASSES: Passes = (
    ("common_subexpressions", common_subexpressions.run),
    ("nhwc", nhwc.run),
)
# Without templates for the processor the rest are left out, and PyTorch's kernels serve.
FUSION_PASSES: Passes = (
    ("split_norms", split_norms.run),
    ("fuse", fuse.run),
    ("find_decisions", find_decisions.run),
)
# These are run again when a layer moves to a more exact form.
FORM_PASSES: Passes = (
    ("mixed_precision", mixed_precision.run),
    ("watch", watch.run),
    ("choose_kernels", choose_kernels.run),
)
KERNEL_PASSES = FUSION_PASSES + FORM_PASSES


def optimise(
    module: tvm.IRModule,
    state: Any,
    dump: Path | None = None,
    kernel_passes: Passes = KERNEL_PASSES,
) -> tvm.IRModule:
    """Run the passes that come before memory planning, writing the IR after each to `dump`."""
    passes = GRAPH_PASSES + kernel_passes if state.has_kernels else GRAPH_PASSES
    return run_passes((("imported", lambda module, _: module), *passes), module, state, dump)


def run_passes(
    passes: Passes, module: tvm.IRModule, state: Any, dump: Path | None = None
) -> tvm.IRModule:
    for name, run in passes:
        module = run(module, state)
        if dump:
            number = len(list(dump.iterdir()))
            (dump / f"{number}_{name}.py").write_text(module.script(), encoding="utf-8")
    return module
