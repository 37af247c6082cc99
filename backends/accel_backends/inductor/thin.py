"""Linear layers on a few rows, as in decoding, which take as long as reading their weights does."""

from __future__ import annotations

import torch
from torch import fx

from ..shared.layers import Layer, layers
from ..shared.nodes import CAST, HALF_DTYPES, LINEAR, aten, before, cast, opaque, replace, val

# Each row needs a register for its sum, and more rows are bound by arithmetic.
MOST_ROWS = 4
# A smaller matrix stays in the processor's cache.
FEWEST_WEIGHTS = 2**16


def is_thin(layer: Layer) -> bool:
    return layer.rows <= MOST_ROWS and val(layer.weight).numel() >= FEWEST_WEIGHTS


def keep_weights_narrow(graph: fx.Graph) -> None:
    """Read a 16-bit model's weights as they are stored, and widen them in registers."""
    for layer in layers(graph, LINEAR):
        stored, *others = _stored_dtypes(layer.weight)
        is_narrow = stored in HALF_DTYPES and not others and layer.value.dtype == torch.float32
        if stored and is_narrow and is_thin(layer):
            finish(layer, product(layer, cast(layer.node, layer.weight, stored)))


def product(layer: Layer, narrow: fx.Node) -> fx.Node:
    """The product in fp32, as sums that Inductor makes into one pass over the weights."""
    place = layer.node
    wide = before(place, CAST, narrow, dtype=torch.float32)
    wide.meta["fixed"] = False
    x = before(place, aten.reshape.default, cast(place, layer.x, torch.float32), [layer.rows, -1])
    # Without this, Inductor would compute the rows again for each output.
    x = opaque(place, val(x), fusion_barrier, x)
    rows = (before(place, aten.select.int, x, 0, row) for row in range(layer.rows))
    sums = [
        before(place, aten.sum.dim_IntList, before(place, aten.mul.Tensor, wide, row), [1])
        for row in rows
    ]
    return before(place, aten.stack.default, sums)


def fusion_barrier(x: torch.Tensor) -> torch.Tensor:
    """Inductor fuses nothing across this, since it is not an operator."""
    return x


def finish(layer: Layer, matrix: fx.Node) -> None:
    """Replace the layer by a matrix of its rows' products."""
    place = layer.node
    if layer.bias:
        matrix = before(place, aten.add.Tensor, matrix, layer.bias)
    result = before(place, aten.reshape.default, matrix, list(layer.value.shape))
    replace(place, cast(place, result, layer.value.dtype))


def _stored_dtypes(node: fx.Node) -> set[torch.dtype | None]:
    """None stands for values that are computed, which the stored dtype may not hold."""
    if node.op == "placeholder":
        return {val(node).dtype}
    if node.target not in (CAST, aten.cat.default, aten.t.default):
        return {None}
    return set().union(*map(_stored_dtypes, node.all_input_nodes))
