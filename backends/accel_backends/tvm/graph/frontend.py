"""From a graph of ATen operators to our own, after the rewrites that all backends share.

Operators that our passes and kernels know become those of `operators.py`. Every other one becomes
a call back into PyTorch, so any graph can be imported. 16-bit floats are widened to fp32.
"""

from __future__ import annotations

import inspect
import operator
from pathlib import Path
from typing import Any

import torch
import tvm
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from accel import flops
from accel.errors import UnsupportedError
from accel.protocol import Context, Graph, tracing

from ...shared import passes, rewrites
from ...shared.nodes import arguments, calls, val
from ..runtime.dtypes import dtype_name, torch_dtype, widened
from ..runtime.library import OPERATORS, encode_argument
from . import ir
from .converters import CONVERTERS, Call
from .ir import Emitter, Module, Node
from .pairs import rewrite_pairs
from .relax_form import from_relax, to_relax

# Merged weights exist in fp32 while they are packed, so their number is bounded.
MAX_MERGED_WEIGHTS = 32 * 2**20
# These read a tensor's memory layout, which the passes change.
_LAYOUT_DEPENDENT = ("aten.view.dtype", "aten._reshape_alias")
_CPU = torch.device("cpu")
# An export is traced through these. Unlike the library's own, they take channels first.
_TRACED: dict[str, Any] = {op: inspect.unwrap(each) for op, each in OPERATORS.items()} | {
    "broadcast_to": lambda x, shape: torch.full(shape, x) if type(x) is float else x.expand(shape),
    "strided_slice": lambda x, axes, begin, end: torch.ops.aten.slice(x, *axes, *begin, *end),
}


def module_of(context: Context, for_kernels: bool = True) -> Module:
    """An export is turned back into a graph, so that it gets the same rewrites as its model."""
    if context.exported is None:
        return import_graph(context.graph(), for_kernels)
    function = ir.Function(
        from_relax(tvm.ir.load_json(context.exported.read_text(encoding="utf-8")))
    )
    return import_graph(_trace(function), for_kernels, function.attrs["outputs"])


def export_module(context: Context, file: Path) -> None:
    """Write the module while it still suits every target, with each layer on its own."""
    file.write_text(tvm.ir.save_json(to_relax(module_of(context, False))), encoding="utf-8")


def _trace(function: ir.Function) -> Graph:
    count = int(function.attrs["num_input"])
    params = [*function.params[count:], *function.params[:count]]

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(params, tensors, strict=True))
        for node in function.nodes:
            args = [x.attrs["value"] if x.op == "constant" else values[x] for x in node.args]
            values[node] = _TRACED[node.op](*args, **node.attrs)
        return [values[output] for output in function.outputs]

    with tracing, passes.plain_mode(_CPU), torch._subclasses.FakeTensorMode():
        examples = [torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=_CPU) for x in params]
        module = make_fx(run, pre_dispatch=True)(*examples)
    return Graph(module, tuple(function.attrs["weights"]))


def import_graph(graph: Graph, for_kernels: bool = True, layouts: Any = None) -> Module:
    """The parameters of "main" are the inputs and then the weights.

    `layouts` has the results' dtypes and strides, if they are not the graph's own.
    """
    copy = passes.editable(graph)
    layouts = layouts or [_layout(val(x)) for x in tree_leaves(copy.output_node().args)]
    with passes.plain_mode(_CPU):
        passes.rewrite(copy)
        rewrites.fold_batch_norms(copy, into_weights=False)
        if for_kernels:
            rewrites.merge_projections(copy, max_weights=MAX_MERGED_WEIGHTS)
            rewrite_pairs(copy)
    placeholders, count = list(copy.find_nodes(op="placeholder")), len(graph.weights)
    params = {node: _parameter(node) for node in (*placeholders[count:], *placeholders[:count])}

    def body(emit: Emitter) -> list[Node]:
        values: dict[fx.Node, Any] = {}
        for node in (*calls(copy), output := copy.output_node()):
            # A parameter is widened where it is first read, so the copy takes memory no sooner.
            for arg in node.all_input_nodes:
                if arg not in values:
                    values[arg] = emit.cast(params[arg], _type(val(arg))[1])
            if node is not output:
                values[node] = _convert(emit, node, values)
        return [values[result] for result in tree_leaves(output.args)]

    attrs = {"num_input": len(params) - count, "weights": list(graph.weights)}
    return ir.write(list(params.values()), attrs | {"outputs": layouts}, body)


def _parameter(node: fx.Node) -> Node:
    return ir.parameter(val(node).shape, dtype_name(val(node).dtype), node.meta["fixed"])


def _type(value: torch.Tensor) -> tuple[ir.Shape, str]:
    return tuple(value.shape), dtype_name(widened(value.dtype))


def _layout(value: torch.Tensor) -> dict[str, Any]:
    """Results get eager's dtype and order of axes, since callers may `view` them."""
    return {"dtype": dtype_name(value.dtype), "strides": torch.empty_like(value).stride()}


def _convert(emit: Emitter, node: Any, values: dict[fx.Node, Any]) -> Any:
    if node.target is operator.getitem:
        return values[node.args[0]][node.args[1]]
    name, results = str(node.target), tree_leaves(val(node))
    is_aten = isinstance(node.target, torch._ops.OpOverload) and all(map(torch.is_tensor, results))
    if not is_aten or name.startswith(_LAYOUT_DEPENDENT):
        raise UnsupportedError(f"the tvm backend cannot run the operator {name}")
    converter = CONVERTERS.get(name.removeprefix("aten.").rpartition(".")[0])
    # Only a concatenation's converter can take an empty tensor.
    tensors = (
        [node] if name.startswith(("aten.cat.", "aten.concat")) else [node, *node.all_input_nodes]
    )
    if converter and all(val(each).numel() for each in tensors):
        named: Any = fx.map_arg(arguments(node), values.__getitem__)
        if result := converter(Call(emit, node.target, named, *_type(val(node)))):
            return result
    return _library_call(emit, node, values)


def _library_call(emit: Emitter, node: Any, values: dict[fx.Node, Any]) -> Node | list[Node]:
    tensors: list[Node] = []

    def encode(argument: object) -> object:
        if not isinstance(argument, fx.Node):
            return encode_argument(argument)
        tensors.append(values[argument])
        return {"tensor": len(tensors) - 1}

    args, kwargs = tree_map(encode, (node.args, node.kwargs))
    count = flops.of_call(node.target, *fx.map_arg((node.args, node.kwargs), val))
    attrs = {"op": str(node.target), "args": args, "kwargs": kwargs, "flops": count}

    def result(item: int | None, value: torch.Tensor) -> Node:
        return emit.packed("torch", tensors, attrs | {"item": item}, *_type(value))

    if torch.is_tensor(val(node)):
        return result(None, val(node))
    return [result(item, value) for item, value in enumerate(val(node))]
