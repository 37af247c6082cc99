"""The passes that every target runs, in order. Each target's compiler lists those that follow."""

from collections.abc import Callable
from typing import Any

from .ir import Module
from .passes import (
    claim_products,
    common_subexpressions,
    drop_rows,
    find_decisions,
    fuse,
    group_by_token,
    join_products,
    nhwc,
    split_channels,
    split_norms,
)
from .relax_form import to_relax
from .state import BuildState

# A pass takes the module and its target's state.
Pass = Callable[[Module, Any], Module]
Passes = tuple[tuple[str, Pass], ...]

GRAPH_PASSES: Passes = (
    ("common_subexpressions", common_subexpressions.run),
    ("claim_products", claim_products.run),
    ("split_channels", split_channels.run),
    ("nhwc", nhwc.run),
)
FUSION_PASSES: Passes = (
    ("drop_rows", drop_rows.run),
    ("join_products", join_products.run),
    ("group_by_token", group_by_token.run),
    ("split_norms", split_norms.run),
    ("fuse", fuse.run),
    ("find_decisions", find_decisions.run),
)


def optimise(module: Module, state: BuildState) -> Module:
    passes = GRAPH_PASSES + FUSION_PASSES if state.has_kernels else GRAPH_PASSES
    return run_passes((("imported", lambda module, _: module), *passes), module, state)


def run_passes(passes: Passes, module: Module, state: BuildState) -> Module:
    for name, run in passes:
        module = run(module, state)
        if state.dump:
            number = len(list(state.dump.iterdir()))
            (state.dump / f"{number}_{name}.py").write_text(
                to_relax(module).script(), encoding="utf-8"
            )
    return module
