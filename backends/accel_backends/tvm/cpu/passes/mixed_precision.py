"""Choose each product's form. Activations, sums and everything pointwise stay in fp32."""

import math

from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.passes.patterns import suits_winograd
from ..bound import FORMS, Form
from ..formats import GROUP_WORDS, VALUES_PER_WORD
from ..kernels.winograd_tiles import fits
from ..state import CpuState
from .names import name_products

# Packing takes a narrower layer's time. Such layers also often are a model's first and last.
MIN_INT8_WIDTH = 128
# Attention over fewer keys is cheap anyway, and their errors do not average out.
MIN_INT8_KEYS = 257


def _suits_int8(node: Node) -> bool:
    if node.op == "attention":
        q, k, _, *mask = node.args
        fits_a_group = q.shape[3] <= GROUP_WORDS * VALUES_PER_WORD["int8"]
        return fits_a_group and not mask and k.shape[1] >= MIN_INT8_KEYS
    columns, channels, *window = node.args[0].shape
    if suits_winograd(node):
        # F(4,3) is too inexact in int8, and as fast in int16 as F(2,3) is in int8.
        return not fits("f4", "int16", channels * columns, node.attrs["upsampled"])
    return min(columns, channels * math.prod(window)) >= MIN_INT8_WIDTH


def _first_form(node: Node, state: CpuState) -> Form:
    if node.attrs.get("decides"):
        return FORMS[-1]
    if state.precision == "fp32":
        return "fp32"
    return "int8" if state.precision == "int8" and _suits_int8(node) else "int16"


def run(module: Module, state: CpuState) -> Module:
    function = Function(module)
    names = name_products(function)

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node not in names:
            return None
        moved = (state.moved[name] for name in names[node] if name in state.moved)
        form = max([_first_form(node, state), *moved], key=FORMS.index)
        return emit.like(node, form=form, names=names[node])

    return rewrite(function, rule)
