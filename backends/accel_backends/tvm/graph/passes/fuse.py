"""Fuse pointwise operators, padding and upsampling into the dense layers and convolutions.

A layer takes in the operators after it (bias, residual, activation, GEGLU) as its epilogue, and
those before it (normalisation, activation) as its prologue. The rest are fused with each other.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import CONVOLUTIONS, as_rows, bias_addition, is_dense
from .pointwise_groups import FormulaWriter, grow_backward, grow_forward, is_pointwise
from .windows import picture_filters, window_of


@dataclass
class _Layer:
    product: Node
    # What the product reads once padding and upsampling are taken in.
    source: Node
    geometry: dict[str, Any]
    prologue: list[Node] = field(default_factory=list)
    epilogue: list[Node] = field(default_factory=list)
    # The value and the gate of a gated layer, such as GEGLU.
    parts: list[Node] = field(default_factory=list)

    @property
    def result(self) -> Node:
        return self.epilogue[-1] if self.epilogue else self.product


def _dense(node: Node) -> _Layer:
    line = 1, as_rows(node.shape)[1]
    return _Layer(node, node.args[0], {"in_size": line, "out_size": line})


def _gated_parts(product: Node) -> list[Node]:
    """The two slices that split a dense layer's result down the middle, as gating does."""
    whole = bias_addition(product) or product
    axis, half = len(whole.shape) - 1, whole.shape[-1] // 2
    wanted = [{"axes": [axis], "begin": [at], "end": [at + half]} for at in (0, half)]
    slices = [user for user in whole.users if user and user.op == "strided_slice"]
    slices.sort(key=lambda node: node.attrs["begin"])
    even = is_dense(product) and whole.shape[-1] % 2 == 0 and len(whole.users) == 2
    return slices if even and [node.attrs for node in slices] == wanted else []


def _emit_layer(emit: Emitter, layer: _Layer) -> Node:
    before = FormulaWriter(emit, as_rows(layer.source.shape))
    before.compute(layer.prologue)
    if not before.steps:
        before.operand(emit[layer.source], before.rows)
    after = FormulaWriter(emit, as_rows(layer.result.shape))
    addition = bias_addition(layer.product)
    for part, node in enumerate(layer.parts or [layer.product]):
        after.known[node] = after.step("product", part)
        if layer.parts and addition:
            width = node.shape[-1]
            bias = emit.slice(emit[addition.args[1]], 0, part * width, (part + 1) * width)
            after.known[node] = after.step(
                "add", after.known[node], after.operand(bias, (1, 1, width))
            )
    after.compute(layer.epilogue)
    weight = picture_filters(emit, emit[layer.product.args[1]])
    if is_dense(layer.product):
        weight = emit.reshape(emit.permute(weight, [1, 0]), (*weight.shape[::-1], 1, 1))
    attrs = layer.geometry | {
        "prologue": before.steps,
        "epilogue": after.steps,
        "parts": len(layer.parts) or 1,
    }
    fused = emit.packed("layer", [weight, *before.operands, *after.operands], attrs, after.rows)
    return emit.reshape(fused, layer.result.shape)


def _emit_group(emit: Emitter, group: list[Node]) -> Node:
    writer = FormulaWriter(emit, as_rows(group[-1].shape))
    writer.compute(group)
    fused = emit.packed("pointwise", writer.operands, {"formula": writer.steps}, writer.rows)
    return emit.reshape(fused, group[-1].shape)


def _find_layers(
    function: Function, position: dict[Node, int], taken: set[Node], state: BuildState
) -> list[_Layer]:
    layers = [
        _dense(node) if is_dense(node) else _Layer(node, *window_of(node))
        for node in function.nodes
        if node.op in ("matmul", *CONVOLUTIONS) and node.args[1].fixed and not node.fixed
    ]
    layers = [layer for layer in layers if state.has_frames or "frames" not in layer.geometry]
    for layer in layers:
        if parts := _gated_parts(layer.product):
            layer.epilogue = grow_forward(parts, position, taken)
            layer.parts = parts if layer.epilogue else []
        layer.epilogue = layer.epilogue or grow_forward([layer.product], position, taken)
        taken.update(layer.epilogue)
    for layer in layers:
        if layer.source.only_user and is_pointwise(layer.source) and layer.source not in taken:
            layer.prologue = grow_backward(layer.source, position, taken)
            taken.update(layer.prologue)
    return layers


def run(module: Module, state: BuildState) -> Module:
    function = Function(module)
    position = {node: i for i, node in enumerate(function.nodes)}
    taken: set[Node] = set()
    layers = {layer.result: layer for layer in _find_layers(function, position, taken, state)}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(function.nodes):
        if node not in taken and is_pointwise(node) and node.op != "reshape":
            groups[node] = grow_backward(node, position, taken)
            taken.update(groups[node])

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node in layers:
            return _emit_layer(emit, layers[node])
        if node in groups:
            return _emit_group(emit, groups[node])
        if node.op.startswith("nn.attention") and not node.fixed:
            return emit.packed(
                "attention", [emit[arg] for arg in node.args], node.attrs, node.shape
            )
        return None

    return rewrite(function, rule)
