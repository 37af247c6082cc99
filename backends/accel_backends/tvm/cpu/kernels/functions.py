"""Vector forms of the exponential, the activations that are built on it, and the sine."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from ...tir.builder import Expr, when
from ...tir.formula import LOG2_E
from .thread import Register, Worker, as_float, as_int, intrinsic, lane_count, let

# Adding this rounds a float to an integer, which is then in the sum's low bits.
ROUNDER = 1.5 * 2**23
# Immediates of AVX-512: round down without an exception, and round as the processor is set.
_ROUND_DOWN, _AS_SET = 9, 4
# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Cody and Waite: their products with a whole number are exact, or too small to matter.
_PI_PARTS, _LARGEST_ANGLE = (3.140625, 9.67502593994140625e-4, 1.509957990978376e-7), 1e4
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))


def at_least(worker: Worker, floor: float, x: Expr) -> Expr:
    """In this order of operands a NaN stays a NaN."""
    return tirx.max(worker.splat(floor), x)


def _polynomial(worker: Worker, coefficients: Sequence[float], x: Expr) -> Expr:
    total = worker.splat(float(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total


def _exp2_series(worker: Worker, x: Expr, start: float, degree: int, factor: float) -> Expr:
    """For x from `start` to `start` + 1."""
    series = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[start, start + 1])
    coefficients = series.convert(kind=np.polynomial.Polynomial).coef.astype(np.float64) * factor
    return _polynomial(worker, coefficients.tolist(), x)


def exp2(
    worker: Worker, x: Expr, degree: int = 5, factor: float = 1.0, subnormal: bool = False
) -> Expr:
    """`factor` * 2**x for x <= 128. Degree 5 is exact to 2e-7, and degree 3 to 1e-4.

    It is quicker on AVX-512 if it may give `subnormal` results, which some processors are slow to
    multiply. So they suit only a caller that adds to them.
    """
    if "avx512dq" in worker.isa.features and subnormal:
        x, all_lanes = let(x), tirx.const(2**16 - 1, "uint16")
        dtype, name = str(x.ty.dtype), "llvm.x86.avx512.mask.{}.ps.512"
        fraction = intrinsic(dtype, name.format("reduce"), x, _ROUND_DOWN, x, all_lanes, _AS_SET)
        series = _exp2_series(worker, let(fraction), 0.0, degree, factor)
        return let(intrinsic(dtype, name.format("scalef"), series, x, x, all_lanes, _AS_SET))
    x = let(at_least(worker, -127.0, x))
    biased = let(x + (ROUNDER + 127))
    fraction = let(x - (biased - (ROUNDER + 127)))
    power = as_float(as_int(biased) << worker.splat(23, "int32"))
    return let(_exp2_series(worker, fraction, -0.5, degree, factor) * power)


def _one_plus_exp_of_minus(worker: Worker, x: Expr) -> Expr:
    return exp2(worker, tirx.min(worker.splat(128.0), x * -LOG2_E), subnormal=True) + 1.0


def sigmoid(worker: Worker, x: Expr) -> Expr:
    return worker.splat(1.0) / _one_plus_exp_of_minus(worker, x)


def silu(worker: Worker, x: Expr) -> Expr:
    return x / _one_plus_exp_of_minus(worker, x)


def gelu_tanh(worker: Worker, x: Expr) -> Expr:
    slope = 2 * math.sqrt(2 / math.pi)
    return x / _one_plus_exp_of_minus(worker, x * (x * x * (0.044715 * slope) + slope))


def gelu(worker: Worker, x: Expr) -> Expr:
    """max(x, 0) - |x| erfc(|x| / √2) / 2."""
    size = let(tirx.abs(x))
    t = let(worker.splat(1.0) / (size * (_ERFC_SLOPE / math.sqrt(2)) + 1.0))
    tail = _polynomial(worker, _ERFC_SERIES, t) * exp2(worker, x * x * (-LOG2_E / 2), factor=-0.5)
    return size * tail + at_least(worker, 0.0, x)


def sin(worker: Worker, x: Expr) -> Expr:
    """sin(x - n π), with the sign that n gives. Huge angles are left to the C library."""
    biased = let(x * (1 / math.pi) + ROUNDER)
    turns, rest = let(biased - ROUNDER), x
    for part in _PI_PARTS:
        rest = let(turns * -part + rest)
    near = _polynomial(worker, _SINE_SERIES, let(rest * rest)) * rest
    result = Register(as_float(as_int(near) ^ (as_int(biased) << worker.splat(31, "int32"))))
    with when(lane_count(tirx.abs(x) > worker.splat(_LARGEST_ANGLE)) > 0):
        result.value = tirx.Select(
            tirx.abs(x) > worker.splat(_LARGEST_ANGLE), tirx.sin(x), result.value
        )
    return result.value


ACTIVATIONS = {
    "sin": sin,
    "sigmoid": sigmoid,
    "nn.silu": silu,
    "nn.gelu": gelu,
    "nn.gelu_tanh": gelu_tanh,
    "nn.relu": lambda worker, x: at_least(worker, 0.0, x),
}
# Under the first value an activation gives about 0, and over the second it grows no more.
PASSED_RANGES = {
    "sigmoid": (-8.0, 8.0),
    "nn.silu": (-8.0, math.inf),
    "nn.gelu": (-4.0, math.inf),
    "nn.gelu_tanh": (-4.0, math.inf),
    "nn.relu": (0.0, math.inf),
}
