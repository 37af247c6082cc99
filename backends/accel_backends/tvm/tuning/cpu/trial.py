"""From a site and a choice to the calls of a trial.

The site goes alone through the pass that builds use, so what is measured is what will run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...cpu.bound import TALLY_SIZE
from ...cpu.passes import choose_kernels
from ...graph import ir
from ...graph.ir import Function, Node
from ...runtime.layout import broadcast_strides
from ..interface import Call, Noise, Tensor, Trial


def _alone(node: Node, state: Any) -> Function:
    params = [ir.parameter(arg.shape, "float32") for arg in node.args]
    module = ir.write(params, {"num_input": len(params)}, lambda emit: [emit.like(node, params)])
    return Function(choose_kernels.run(module, state))


def describe(node: Node, state: Any) -> Trial:
    """The trial but for its library, whose kernels are left in `state.launches`."""
    function = _alone(node, state)
    tensors: list[Tensor] = []
    setup: list[Call] = []
    calls: list[Call] = []
    values: dict[Node, Tensor] = {}

    def argument(tensor: Tensor) -> dict[str, int]:
        if not any(known is tensor for known in tensors):
            tensors.append(tensor)
        return {"tensor": next(i for i, known in enumerate(tensors) if known is tensor)}

    def call(step: Node, shapes: Sequence[Sequence[int]]) -> Call:
        operands = [values[operand] for operand in (*step.args, step)]
        if "moves" in step.attrs:  # Nothing reads its tally.
            operands.insert(0, Tensor(shape=[TALLY_SIZE], dtype="float64"))
            shapes = [(1, 1, TALLY_SIZE), *shapes]
        numbers = step.attrs["numbers"] + [n for x in shapes for n in broadcast_strides(x)[:2]]
        scratch = Tensor(shape=[step.attrs["scratch"] or 1], dtype="float32", per_thread=True)
        integers = Tensor(shape=[len(numbers)], dtype="int64", values=numbers)
        args = [argument(tensor) for tensor in (*operands, scratch, integers)]
        return Call(
            symbol=step.attrs["symbol"], args=[*args, "threads" if step.attrs["parallel"] else 1]
        )

    for seed, param in enumerate(function.params):
        is_weight = node.op == "layer" and seed == 0
        scale = math.prod(param.shape[1:]) ** -0.5 if is_weight else 1.0
        noise = Noise(seed=seed, scale=scale, shape=param.shape)
        values[param] = Tensor(shape=[math.prod(param.shape)], dtype="float32", noise=noise)
    for step in function.nodes:
        source = values[step.args[0]]
        values[step] = Tensor(shape=[math.prod(step.shape)], dtype="float32")
        if step.op == "reshape":
            values[step] = source
        elif step.op == "permute_dims":
            values[step]["noise"] = source["noise"] | {
                "shape": step.args[0].shape,
                "axes": step.attrs["axes"],
            }
            values[step]["cold"] = True
        elif step.op == "pack":
            values[step]["cold"] = True
            parts, (columns, *rest) = step.attrs["parts"], step.args[0].shape
            setup.append(call(step, [(parts, columns // parts, math.prod(rest)), step.shape]))
        else:
            calls.append(call(step, [operand.shape for operand in (*step.args, step)]))
    result = argument(values[function.outputs[0]])["tensor"]
    return Trial(library="", tensors=tensors, setup=setup, calls=calls, result=result)
