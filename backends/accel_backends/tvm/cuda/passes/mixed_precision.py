"""Choose each product's arithmetic, and the dtype in which each kernel stores its result.

A model with fp16 or bf16 weights is known to fit that dtype, so its activations are stored that
way. An fp32 one may not fit fp16: the residual stream of SDXL's VAE passes 65,504. There only what
follows closely on a normalisation is multiplied in fp16. The rest is stored in fp32, and multiplied
in TF32.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.passes.patterns import PRODUCTS, STATISTICS, VIEWS, origin
from ..kernels.tensor_cores import HALVES, Arithmetic
from ..state import CudaState


def _readers(node: Node) -> Iterator[tuple[Node, int]]:
    """Each operator that reads these values in the end, and as which argument."""
    for user in filter(None, node.users):
        if user.op in (*VIEWS, "concat"):
            yield from _readers(user)
        else:
            yield from ((user, at) for at, arg in enumerate(user.args) if arg is node)


def _is_bounded(node: Node) -> bool:
    """Whether a normalisation, with no residual added since, limits the size of the values."""
    node = origin(node)
    if node.op == "pointwise":
        return any(origin(arg).op in STATISTICS for arg in node.args)
    if node.op == "layer":
        return all(arg.fixed for arg in node.args[2:]) and _is_bounded(node.args[1])
    return node.op == "attention"


class _Policy:
    def __init__(self, function: Function, state: CudaState) -> None:
        matrices = {p.dtype for p in function.params if p.fixed and len(p.shape) > 1 and p.users}
        # Without our products there is no bf16, and PyTorch would round each fp16 one's result.
        usable: list[Arithmetic] = ["fp16", "bf16"] if state.gpu.has_products else ["fp16"]
        is_narrow = state.precision != "fp32" and "float32" not in matrices
        # The 16-bit arithmetic that the model's own dtype allows throughout, if any.
        self.own = next((each for each in usable if is_narrow and HALVES[each] in matrices), None)
        self._is_mixed = state.precision != "fp32" and state.gpu.has_products
        self._in_16_bits: set[Node] = set()

    def arithmetic(self, node: Node) -> Arithmetic:
        if self.own:
            return self.own
        if not self._is_mixed or node.attrs.get("decides"):
            return "fp32"
        return "fp16" if node.op == "attention" or _is_bounded(node.args[1]) else "tf32"

    def stored(self, node: Node) -> str:
        """Ask in the function's order."""
        readers = list(_readers(node))
        half = bool(readers) and all(self._multiplies_in_16_bits(*reader) for reader in readers)
        if self.own and all(self._takes_16_bits(*reader) for reader in readers):
            # Eager may work out a formula in fp32, as it does the angles of a timestep.
            half |= node.op in PRODUCTS or any(origin(arg) in self._in_16_bits for arg in node.args)
        if half:
            self._in_16_bits.add(node)
        return HALVES[self.own or "fp16"] if half else "float32"

    def _multiplies_in_16_bits(self, user: Node, at: int) -> bool:
        operand = at == 1 if user.op == "layer" else user.op == "attention" and at < 3
        return operand and self.arithmetic(user) in HALVES

    def _takes_16_bits(self, user: Node, at: int) -> bool:
        return at < 3 if user.op == "attention" else user.op in ("layer", "pointwise", *STATISTICS)


def run(module: Module, state: CudaState) -> Module:
    function = Function(module)
    policy = _Policy(function, state)

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.op == "pointwise":
            return emit.like(node, stored=policy.stored(node))
        if node.op not in PRODUCTS:
            return None
        arithmetic, stored = policy.arithmetic(node), policy.stored(node)
        # PyTorch rounds a result and a mask to the operands' dtype, and decides about TF32.
        is_rounded = stored == "float16" and not (node.op == "attention" and node.args[3:])
        try_library = arithmetic == "tf32" or bool(policy.own) or is_rounded
        return emit.like(node, arithmetic=arithmetic, stored=stored, try_library=try_library)

    return rewrite(function, rule)
