"""The passes, in order."""

from collections.abc import Callable
from pathlib import Path

import tvm

from .passes import (
    choose_kernels,
    combine_parallel_dense,
    common_subexpressions,
    fuse,
    mixed_precision,
    nhwc,
    simplify,
    split_norms,
)
from .passes.job import Job

Pass = Callable[[tvm.IRModule, Job], tvm.IRModule]

GRAPH_PASSES: tuple[tuple[str, Pass], ...] = (
    ("simplify", simplify.run),
    ("common_subexpressions", common_subexpressions.run),
    ("combine_parallel_dense", combine_parallel_dense.run),
    ("nhwc", nhwc.run),
)
# Without templates for the processor these are left out, and PyTorch's kernels serve.
KERNEL_PASSES: tuple[tuple[str, Pass], ...] = (
    ("split_norms", split_norms.run),
    ("fuse", fuse.run),
    ("mixed_precision", mixed_precision.run),
    ("choose_kernels", choose_kernels.run),
)


def optimise(module: tvm.IRModule, job: Job, dump: Path | None = None) -> tvm.IRModule:
    """Run the passes that come before memory planning, writing the IR after each to `dump`."""
    passes = GRAPH_PASSES + KERNEL_PASSES if job.templates else GRAPH_PASSES
    for number, (name, run) in enumerate((("imported", lambda module, _: module), *passes)):
        module = run(module, job)
        if dump:
            (dump / f"{number}_{name}.py").write_text(module.script(), encoding="utf-8")
    return module
