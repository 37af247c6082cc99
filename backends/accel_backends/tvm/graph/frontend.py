"""From a graph of ATen operators to Relax.

Operators that our passes and kernels know become Relax's own. Every other one becomes a call back
into PyTorch, so any graph can be imported. 16-bit floats are widened to fp32 on the way in.
"""

from __future__ import annotations

import json
import operator
from pathlib import Path
from typing import Any

import torch
import tvm
from torch import fx
from torch.utils._pytree import tree_map
from tvm import relax

from accel import flops
from accel.errors import UnsupportedError
from accel.protocol import Context, Graph

from ..runtime.dtypes import dtype_name, widened
from ..runtime.library import encode_argument
from . import ir
from .converters import CONVERTERS, Call
from .ir import Emitter, Node

# These read a tensor's memory layout, which the passes change.
_LAYOUT_DEPENDENT = ("aten.as_strided", "aten.view.dtype", "aten._reshape_alias")


def module_of(context: Context) -> tvm.IRModule:
    if context.exported is None:
        return import_graph(context.graph())
    return tvm.ir.load_json(context.exported.read_text(encoding="utf-8"))


def export_module(context: Context, file: Path) -> None:
    """Write the module as it is before any pass, when it still suits every target."""
    file.write_text(tvm.ir.save_json(module_of(context)), encoding="utf-8")


def import_graph(graph: Graph) -> tvm.IRModule:
    """The parameters of "main" are the inputs and then the weights."""
    fx_nodes = list(graph.module.graph.nodes)
    placeholders = [node for node in fx_nodes if node.op == "placeholder"]
    weights, inputs = placeholders[: len(graph.weights)], placeholders[len(graph.weights) :]
    params = {node: _parameter(node, node in weights) for node in (*inputs, *weights)}
    results = list(fx_nodes[-1].args[0])

    def body(emit: Emitter) -> list[Node]:
        values: dict[fx.Node, Any] = {
            node: emit.cast(param, _type(node.meta["val"])[1]) for node, param in params.items()
        }
        for node in fx_nodes:
            if node.op == "call_function" and node.users:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = _convert(emit, node, args, kwargs)
        return [values[result] for result in results]

    layouts = [_layout(result.meta["val"]) for result in results]
    attrs = {
        "num_input": len(inputs),
        "weights": json.dumps(graph.weights),
        "outputs": json.dumps(layouts),
    }
    return ir.write(list(params.values()), attrs, body)


def _parameter(node: fx.Node, is_weight: bool) -> Node:
    value = node.meta["val"]
    var = relax.Var(node.name, relax.TensorType(_type(value)[0], dtype_name(value.dtype)))
    return Node("weight" if is_weight else "input", (), {}, var, is_weight)


def _type(value: object) -> tuple[ir.Shape, str]:
    if not isinstance(value, torch.Tensor) or not all(type(size) is int for size in value.shape):
        raise UnsupportedError("a size or a Python number depends on a tensor's values")
    return tuple(value.shape), dtype_name(widened(value.dtype))


def _layout(value: torch.Tensor) -> dict[str, Any]:
    """Results get eager's dtype and order of axes, since callers may `view` them."""
    dense = torch.empty_like(_on_meta(value))
    return {"dtype": dtype_name(value.dtype), "strides": dense.stride()}


def _on_meta(value: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(
        value.shape, value.stride(), dtype=widened(value.dtype), device="meta"
    )


def _convert(emit: Emitter, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    name, value = str(node.target), node.meta.get("val")
    if isinstance(value, torch.dtype):
        return value
    if not isinstance(node.target, torch._ops.OpOverload) or name.startswith(_LAYOUT_DEPENDENT):
        raise UnsupportedError(f"the tvm backend cannot run the operator {name}")
    several = isinstance(value, list | tuple)
    types = [_type(item) for item in value] if several else [_type(value)]  # type: ignore[union-attr]
    converter = CONVERTERS.get(name.removeprefix("aten.").rpartition(".")[0])
    if name.startswith("aten._native_batch_norm_legit_no_training"):
        types = types[:1]  # The rest are empty, and only for gradients.
    empty = any(0 in shape for shape, _ in types) or any(
        isinstance(v := source.meta.get("val"), torch.Tensor) and v.numel() == 0
        for source in node.all_input_nodes
    )
    if converter and not empty:
        schema = node.target._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        named = {
            argument.name: given.get(argument.name, argument.default_value) for argument in schema
        }
        result = converter(Call(emit, named, [shape for shape, _ in types], types[0][1]))
        if result is not None:
            return [result] if several and isinstance(result, Node) else result
    return _library_call(emit, node, (args, kwargs), types, several)


def _library_call(
    emit: Emitter, node: fx.Node, arguments: Any, types: list[tuple[ir.Shape, str]], several: bool
) -> Node | list[Node]:
    tensors: list[Node] = []

    def encode(argument: object) -> object:
        if not isinstance(argument, Node):
            return encode_argument(argument)
        tensors.append(argument)
        return {"tensor": len(tensors) - 1}

    args, kwargs = tree_map(encode, arguments)
    attrs = {"op": str(node.target), "args": args, "kwargs": kwargs, "flops": _flops(node)}
    results = [
        emit.packed("torch", tensors, attrs | {"item": item if several else None}, shape, dtype)
        for item, (shape, dtype) in enumerate(types)
    ]
    return results if several else results[0]


def _flops(node: fx.Node) -> int:
    values = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return flops.of_call(node.target, *values)
