"""A module in Relax, which is the form that exports and dumps have.

An operator that Relax lacks is a packed call whose first argument holds its attributes as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import tvm
from tvm import relax

from . import ir
from .ir import Emitter, Module, Node
from .operators import STANDARD

_AS_JSON = ("weights", "outputs")


def to_relax(module: Module) -> tvm.IRModule:
    function, builder = ir.Function(module), relax.BlockBuilder()
    exprs: dict[Node, Any] = {
        x: relax.Var(f"{x.op}{number}", relax.TensorType(x.shape, x.dtype))
        for number, x in enumerate(function.params)
    }
    attrs = function.attrs | {
        name: json.dumps(function.attrs[name]) for name in _AS_JSON if name in function.attrs
    }
    with builder.function("main", list(exprs.values()), attrs=attrs):
        with builder.dataflow():
            for node in function.nodes:
                args = [
                    exprs[x] if x in exprs else relax.const(x.attrs["value"], x.dtype)
                    for x in node.args
                ]
                exprs[node] = builder.emit(_call(node, args))
            result = builder.emit_output(relax.Tuple([exprs[x] for x in function.outputs]))
        builder.emit_func_output(result)
    return builder.get()


def _call(node: Node, args: list[Any]) -> Any:
    if node.op not in STANDARD:
        attrs, result = json.dumps(node.attrs), relax.TensorType(node.shape, node.dtype)
        return relax.call_pure_packed(node.op, tvm.ir.StringImm(attrs), *args, ty_args=result)
    typed = dict(node.attrs)
    if "scale" in typed:
        typed["scale"] = tvm.tirx.FloatImm("float32", typed["scale"])
    return attrgetter(node.op)(relax.op)(*([args] if node.op == "concat" else args), **typed)


def from_relax(module: tvm.IRModule) -> Module:
    main = module["main"]
    attrs = {str(name): _plain(value) for name, value in dict(main.attrs).items()}
    attrs |= {name: json.loads(attrs[name]) for name in _AS_JSON}
    known = {
        var: ir.parameter(*_type(var), is_weight=number >= attrs["num_input"])
        for number, var in enumerate(main.params)
    }

    def body(emit: Emitter) -> list[Node]:
        *bindings, result = (each for block in main.body.blocks for each in block.bindings)
        for binding in bindings:
            op, args, given = _parts(binding.value)
            nodes = [known.get(x) or emit.constant(x.value.numpy().item()) for x in args]
            known[binding.var] = (
                emit(op, *nodes, **given)
                if op in STANDARD
                else emit.packed(op, nodes, given, *_type(binding.var))
            )
        return [known[var] for var in result.value.fields]

    return ir.write(list(known.values()), attrs, body)


def _type(var: Any) -> tuple[ir.Shape, str]:
    return tuple(int(size) for size in var.ty.shape.values), str(var.ty.dtype)


def _parts(call: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """Its operator, its tensors and its attributes, some of which Relax takes as arguments."""
    op, args = call.op.name.removeprefix("relax."), list(call.args)
    if op == "call_pure_packed":
        return args[0].global_symbol, args[2:], json.loads(args[1].value)
    if op in ("reshape", "broadcast_to", "strided_slice"):
        return op, args[:1], dict(zip(STANDARD[op], map(_plain, args[1:]), strict=False))
    given = {"size": args.pop()} if op == "image.resize2d" else {}
    attrs = {
        name: _plain(given[name] if name in given else getattr(call.attrs, name))
        for name in STANDARD[op]
    }
    return op, list(args[0].fields) if op == "concat" else args, attrs


def _plain(value: Any) -> Any:
    if isinstance(value, relax.ShapeExpr):
        return _plain(value.values)
    if isinstance(value, relax.Tuple):
        return _plain(value.fields)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Iterable) and not isinstance(value, tvm.ir.Expr):
        return [_plain(item) for item in value]
    return getattr(value, "value", value)
