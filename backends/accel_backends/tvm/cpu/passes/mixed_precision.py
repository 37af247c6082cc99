"""Choose each product's form. Activations, sums and everything pointwise stay in fp32."""

import math

from accel.protocol import QUANTISED

from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.passes.patterns import suits_winograd
from ...tir.geometry import PAIRS, Geometry
from ..bound import FORMS, Form
from ..formats import GROUP_VALUES
from ..kernels.winograd_tiles import fits
from ..state import CpuState
from .names import name_products

# Packing takes a narrower layer's time. Such layers also often are a model's first and last.
MIN_INT8_WIDTH = 128
# Attention over fewer keys is cheap anyway, and their errors do not average out.
MIN_INT8_KEYS = 257
# With fewer rows, reading the weights takes a layer's time.
MEMORY_BOUND_ROWS = 24


def _suits_int8(node: Node) -> bool:
    if node.op == "attention":
        q, k, _, *mask = node.args
        fits_a_group = q.shape[3] <= GROUP_VALUES
        return fits_a_group and not mask and k.shape[1] >= MIN_INT8_KEYS
    columns, channels, *window = node.args[0].shape
    if suits_winograd(node):
        # F(4,3) is too inexact in int8, and as fast in int16 as F(2,3) is in int8.
        return not fits("f4", "int16", channels * columns, node.attrs["upsampled"])
    return min(columns, channels * math.prod(window)) >= MIN_INT8_WIDTH


def library_kind(node: Node) -> str | None:
    """As `library_race` times them. None is for one that is too small, or that only we have."""
    if node.op == "attention":
        q, k, _, *mask = node.args
        return None if mask or min(q.shape[1], k.shape[1]) < MIN_INT8_KEYS else "attention"
    columns, channels, *window = node.args[0].shape
    is_wide = min(columns, channels * math.prod(window)) >= MIN_INT8_WIDTH
    if not is_wide or math.prod(node.shape[:2]) <= MEMORY_BOUND_ROWS:
        return None
    if node.attrs.get("frames") or "experts" in node.attrs:
        return None
    layer = Geometry.of(node.attrs | dict(batch=1, channels=channels, columns=columns))
    axes = zip(*(getattr(layer, name) for name in PAIRS), strict=True)
    is_even = all(out == (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, out, k, s, p, d in axes)
    if layer.upsampled or not is_even:  # oneDNN pads both sides alike.
        return None
    return "3x3" if suits_winograd(node) else "window" if layer.windowed else "dense"


def saving(node: Node, flops: int) -> int:
    """Roughly how much time a lossy form saves this product, as FLOPs."""
    if node.op == "attention":
        return flops // 4
    return max(flops, 2 * MEMORY_BOUND_ROWS * math.prod(node.args[0].shape))


def _first_form(node: Node, state: CpuState) -> Form:
    if node.attrs.get("decides"):
        return FORMS[-1]
    if state.precision == "fp32":
        return "fp32"
    # oneDNN would keep a bf16 copy of weights that were quantised to save memory.
    if state.library and not state.is_quantised and library_kind(node) in state.library:
        return "bf16"
    return "int8" if state.precision in ("int8", "mixed") and _suits_int8(node) else "int16"


def run(module: Module, state: CpuState) -> Module:
    state.is_quantised = QUANTISED in str(module.attrs.get("weights"))
    function = Function(module)
    names = name_products(function)

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node not in names:
            return None
        moved = (state.moved[name] for name in names[node] if state.moved.get(name) in FORMS)
        form = max([_first_form(node, state), *moved], key=FORMS.index)
        return emit.like(node, form=form, names=names[node])

    return rewrite(function, rule)
