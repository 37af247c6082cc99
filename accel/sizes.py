"""Open sizes: PyTorch's symbols while a call is traced and built, and Python source once stored."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
    statically_known_true,
)
from torch.utils._sympy.printers import PythonPrinter

# The value of each symbol, by its name.
Sizes = Mapping[str, int]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FORMULA = "formula of sizes"


def symbol(known: ShapeEnv, name: str, example: int) -> Any:
    """A size of 2 or more."""
    from torch._dynamo.source import ConstantSource  # Dynamo takes a second to import.

    source = ConstantSource(name)
    made = known.create_symbol(example, source, DimDynamic.DYNAMIC)
    return known.create_symintnode(made, hint=example, source=source)


def example(size: Any) -> Any:
    """Its value in the call that was traced. Nothing is specialised to that."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """At every size. For unlike shapes, `==` would rule out the sizes that make them equal."""
    return len(first) == len(second) and all(
        a == b if type(a) is type(b) is int else statically_known_true(a == b)
        for a, b in zip(first, second, strict=True)
    )


def add_call(graph: fx.Graph, target: Any, args: tuple, kwargs: dict[str, Any]) -> fx.Node:
    """`call_function` would warn of a symbol among the arguments, and is slow to look for one."""
    node = graph.call_function(target)
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    return node


def add_copy(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, Any]) -> fx.Node:
    if node.op != "call_function":
        return graph.node_copy(node, copies.__getitem__)
    copy = add_call(graph, node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))
    copy.meta = dict(node.meta)
    return copy


def conditions(symbol: torch.SymInt) -> str:
    """All that has been assumed so far about this symbol and those that were made with it."""
    known = symbol.node.shape_env
    facts = [guard.expr for guard in known.guards]
    facts += [each.expr for checks in known.deferred_runtime_asserts.values() for each in checks]
    for name, bounds in known.var_to_range.items():
        facts += [name >= bounds.lower, *[name <= bounds.upper] * bounds.upper.is_Integer]
    sources = dict.fromkeys(map(PythonPrinter().doprint, facts))
    return " and ".join(f"({each})" for each in sources)


def evaluate(source: str, sizes: Sizes) -> Any:
    return eval(_compiled(source), {**SYMPY_INTERP}, sizes)


_compiled = functools.lru_cache(4096)(lambda source: compile(source, "<sizes>", "eval"))


def dumps(value: Any) -> str:
    """JSON that has a formula for each symbolic number."""
    printed = functools.cache(PythonPrinter().doprint)
    return json.dumps(value, default=lambda each: {_FORMULA: printed(each.node.expr)})


def loads(text: str | bytes, sizes: Sizes) -> Any:
    value = functools.cache(functools.partial(evaluate, sizes=sizes))
    return json.loads(text, object_hook=lambda x: value(x[_FORMULA]) if _FORMULA in x else x)
