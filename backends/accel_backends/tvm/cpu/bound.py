"""The error bound that every call enforces, and the forms through which a layer moves to meet it.

A product knows the noise of its own rounding without a reference. A result is *faint* if it is
under a `margin` of times its noise. Normal results with a relative error of e have 0.8 margin e
of their number faint, so the margin is chosen to make that an eighth at the limit. Counting, unlike
summing squares, is not satisfied by one huge result among drowned ones.

Each step that is watched keeps a tally. A tally over zero moves the layers that the step names.
It also measures a *lossy* step's noise, which tells whether a check still vouches for a call.
"""

from typing import Literal, get_args

from accel.protocol import Precision

from ..runtime.cancellation import QUANTILE
from .formats import Arithmetic

# From the least exact to the most. "bf16" is oneDNN's, and the last does without Winograd's method.
Form = Literal["int8", "bf16", "int16", "fp32", "fp32 direct"]
FORMS: tuple[Form, ...] = get_args(Form)
# Layers in these forms may add up to more than the check allows. Some then move to int16.
LOSSY: tuple[Form, ...] = ("int8", "bf16")

# The relative error that one layer may add.
LIMITS: dict[Precision, float] = {"int8": 5e-2, "mixed": 4e-3, "auto": 4e-3, "fp32": 4e-5}
# What a layer adds on ordinary data. In fp32 only Winograd's method adds more than eager does.
USUAL_ERRORS: dict[Form, float] = {"int8": 1e-2, "bf16": 3e-3, "int16": 6e-4, "fp32": 2e-6}
# Ordinary norms magnify this much.
_LEAST_MAGNIFIED = 3

# A tally is these float64 values for each thread, which are summed over the threads. The last two
# are the squares of the noise and of the results, negated so that they ask for no move. For a norm
# or a difference, their ratio is the square of how much it magnifies the noise before it.
TALLY_SIZE = 5
FAINT, EXCESS, PASSED_EXCESS, NOISE, SIZE = range(TALLY_SIZE)


def _limit(precision: Precision, form: Form) -> float:
    return LIMITS["int8" if form == "int8" else precision]


def margin(precision: Precision, form: Form) -> int:
    return round(QUANTILE / _limit(precision, form))


def most_magnified(precision: Precision, form: Form) -> int:
    """How many times larger than their spread the results of a layer in this form may be."""
    return max(round(_limit(precision, form) / USUAL_ERRORS[form]), _LEAST_MAGNIFIED)


def next_form(form: Form) -> Form:
    return "int16" if form in LOSSY else FORMS[FORMS.index(form) + 1]


def arithmetic_of(form: Form) -> Arithmetic:
    """That of our kernels for a layer in this form."""
    if form == "bf16":
        return "int16"
    return "fp32" if form == "fp32 direct" else form
