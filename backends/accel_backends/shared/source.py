"""FX nodes as Python source, which is stored, reads well and loads without tracing."""

from __future__ import annotations

import math
import operator
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx


def write(
    parameters: Sequence[fx.Node],
    body: Sequence[fx.Node],
    results: Any,
    without: Collection[str] = (),
) -> str:
    """A module that defines `run`. Equal computations give equal text, whatever their nodes' names.

    A target that is a string names a function that `load` is given. Keyword arguments named in
    `without` are left out.
    """
    names = {node: f"v{number}" for number, node in enumerate([*parameters, *body])}
    last_use = {source: node for node in body for source in node.all_input_nodes}
    fx.map_arg(results, lambda node: last_use.pop(node, None))
    bound: dict[str, str] = {}
    lines = [f"def run({', '.join(names[node] for node in parameters)}):"]
    for node in body:
        given = [_text(value, names) for value in node.args]
        given += [f"{k}={_text(v, names)}" for k, v in node.kwargs.items() if k not in without]
        lines.append(f"    {names[node]} = {_bind(node.target, bound)}({', '.join(given)})")
        if spent := [names[each] for each in node.all_input_nodes if last_use.get(each) is node]:
            lines.append(f"    del {', '.join(spent)}")
    lines.append(f"    return {_text(results, names)}")
    return "\n".join([*(f"{name} = {value}" for name, value in bound.items()), *lines, ""])


def load(
    source: str, device: torch.device, functions: Mapping[str, Any] = {}
) -> Callable[..., Any]:
    scope = {"torch": torch, "inf": math.inf, "nan": math.nan, "resolve": pkgutil.resolve_name}
    scope |= {"device": device, **functions}
    exec(compile(source, "<accel program>", "exec"), scope)
    return scope.pop("run")  # type: ignore[return-value]


def _bind(target: Any, bound: dict[str, str]) -> str:
    if isinstance(target, str):
        return target
    if isinstance(target, torch._ops.OpOverload):
        name, value = str(target).replace(".", "_"), f"torch.ops.{target}"
    else:
        module = "operator" if target is operator.getitem else target.__module__
        name, value = target.__name__, f"resolve({f'{module}:{target.__name__}'!r})"
    bound[name] = value
    return name


def _text(value: Any, names: Mapping[fx.Node, str]) -> str:
    if isinstance(value, fx.Node):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, names) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_text(item, names)}' for key, item in value.items())}}}"
    return "device" if isinstance(value, torch.device) else repr(value)
