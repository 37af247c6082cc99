"""Find the operators that models spell out in simpler ones: RMSNorm, GELU and rotary embeddings."""

import math

import tvm

from ..ir import Emitter, Function, Node, rewrite
from ..state import BuildState
from .matching import match

_POWER = ("aten.pow.Tensor_Scalar as power", "x")
_RMS_NORM = (
    "multiply",
    "x",
    ("aten.rsqrt.default", ("add", ("aten.mean.dim as mean", _POWER), ("constant as epsilon",))),
)
_CUBIC = ("multiply", ("add", "x", ("multiply", _POWER, 0.044715)), math.sqrt(2 / math.pi))
_GELU = ("multiply", ("multiply", "x", 0.5), ("add", ("aten.tanh.default", _CUBIC), 1.0))
_SWAPPED = (
    "concat as swapped",
    ("aten.neg.default", ("strided_slice as high", "x")),
    ("strided_slice as low", "x"),
)
_ROTARY = ("add", ("multiply", "x", "cos"), ("multiply", _SWAPPED, "sin"))


def _rms_norm(emit: Emitter, node: Node) -> Node | None:
    found = match(_RMS_NORM, node)
    if not found or found["power"].attrs["args"][1] != 2:
        return None
    if found["mean"].attrs["args"][1] not in ([-1], [len(node.shape) - 1]):
        return None
    if found["mean"].shape != (*found["x"].shape[:-1], 1):
        return None
    gain = emit("broadcast_to", emit.constant(1.0), shape=[node.shape[-1]])
    epsilon = found["epsilon"].attrs["value"]
    return emit("nn.rms_norm", emit[found["x"]], gain, axes=[-1], epsilon=epsilon)


def _gelu(emit: Emitter, node: Node) -> Node | None:
    found = match(_GELU, node)
    if not found or found["power"].attrs["args"][1] != 3:
        return None
    return emit("nn.gelu_tanh", emit[found["x"]])


def _rotary(emit: Emitter, node: Node) -> Node | None:
    """As `attend` takes it, (token, head, channel), from the model's (1, head, token, channel)."""
    found = match(("permute_dims", ("reshape", _ROTARY)), node)
    if not found or node.attrs["axes"] != [1, 0, 2] or node.shape[2] % 2:
        return None
    tokens, heads, size = node.shape
    halves = [{"axes": [3], "begin": [at], "end": [at + size // 2]} for at in (0, size // 2)]
    shapes = [(1, count, tokens, size) for count in (heads, 1, 1)]
    if [found["low"].attrs, found["high"].attrs] != halves or found["swapped"].attrs["axis"] != 3:
        return None
    if [found[name].shape for name in ("x", "cos", "sin")] != shapes:
        return None
    x, cos, sin = (
        emit.reshape(emit.permute(emit[found[name]], [0, 2, 1, 3]), (tokens, shape[1], size))
        for name, shape in zip(("x", "cos", "sin"), shapes, strict=True)
    )
    return emit.packed("rotary", [x, cos, sin], {}, node.shape)


def _rule(emit: Emitter, node: Node) -> Node | None:
    if node.dtype != "float32":
        return None
    if node.only_user and node.only_user.op == "attend":
        return _rotary(emit, node)
    return _rms_norm(emit, node) or _gelu(emit, node)


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    return rewrite(Function(module), _rule)
