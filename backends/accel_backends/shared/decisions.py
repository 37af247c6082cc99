"""Which of PyTorch's operators decide something, so that the least error can change the result."""

# These give a float all the same. Other decisions show in their result's dtype.
_STEPPED = frozenset(
    {"sign", "sgn", "heaviside", "copysign", "threshold", "hardshrink"}
    | {"round", "floor", "ceil", "trunc", "fix", "frac", "floor_divide", "fmod", "remainder"}
)
# No rounding changes what these find.
_CLASSIFYING = frozenset({"isnan", "isinf", "isposinf", "isneginf", "isfinite"})


def is_decision(operator: str, gives_float: bool, rounding_mode: object = None) -> bool:
    """For an `operator` that reads floats, named as in "aten.gt.Scalar"."""
    name = operator.removeprefix("aten.").partition(".")[0]
    if name in _CLASSIFYING or name.endswith("_like") or name.startswith("new_"):
        return False
    return not gives_float or name in _STEPPED or rounding_mode is not None
