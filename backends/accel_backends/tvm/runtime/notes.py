"""What the profiler is told about each step of a plan."""

from __future__ import annotations

from accel.protocol import KernelNote

from .plan import Operation, Plan, Step, View

_ARITHMETIC = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def note(plan: Plan, step: Step, on_library: bool = False) -> KernelNote:
    """`on_library` says that PyTorch's kernel runs in place of ours."""
    attrs, is_ours = step.attrs, step.op == "kernel" and not on_library
    recipes = [(view, plan.buffers[view.buffer].recipe) for view in step.args]
    # The first operand that is made from weights is the layer's own. Later ones may be a norm's.
    weights = next(filter(None, (_weights(recipe) for _, recipe in recipes)), [])
    return KernelNote(
        name=attrs["symbol"] if is_ours else f"torch.{_library_name(step)}",
        shapes=", ".join("x".join(map(str, _shape(*each))) for each in recipes),
        flops=attrs.get("flops", 0),
        executed_flops=attrs.get("executed_flops", 0),
        arithmetic=attrs.get("arithmetic") or _operands(plan, step),
        schedule=attrs["schedule"] if is_ours else "PyTorch's kernel",
        weights="\n".join(weights),
    )


def _library_name(step: Step) -> str:
    name = step.attrs["library"]["op"] if step.op == "kernel" else step.attrs.get("op", step.op)
    return name.removesuffix(".default")


def _weights(recipe: list[Operation]) -> list[str]:
    return [each.attrs["name"] for each in recipe if each.op == "weight"]


def _shape(view: View, recipe: list[Operation]) -> tuple[int, ...]:
    """A weight's own shape says more than that of its panels."""
    shapes = [each.attrs["shape"] for each in recipe if each.op == "weight"]
    return shapes[0] if len(shapes) == 1 else view.shape


def _operands(plan: Plan, step: Step) -> str:
    return _ARITHMETIC.get(plan.buffers[step.args[0].buffer].dtype, "") if step.args else ""
