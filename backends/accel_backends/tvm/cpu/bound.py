"""The error bound that every call enforces, and the forms through which a layer moves to meet it.

A product knows the noise of its own rounding without a reference. A result is *faint* if it is
under a `margin` of times its noise. Normal results with a relative error of e have 0.8 margin e
of their number faint, so the margin is chosen to make that an eighth at the limit. Counting, unlike
summing squares, is not satisfied by one huge result among drowned ones.

Each step that is watched keeps a tally. A tally over zero moves the layers that the step names.
"""

from typing import Literal, get_args

from accel.protocol import Precision

from ..runtime.cancellation import QUANTILE
from .formats import Arithmetic

# From the least exact to the most. The last does without Winograd's method.
Form = Literal["int8", "int16", "fp32", "fp32 direct"]
FORMS: tuple[Form, ...] = get_args(Form)

# The relative error that one layer may add.
LIMITS: dict[Precision, float] = {"int8": 5e-2, "auto": 4e-3, "fp32": 4e-5}
# What a layer adds on ordinary data. In fp32 only Winograd's method adds more than eager does.
USUAL_ERRORS: dict[Form, float] = {"int8": 1e-2, "int16": 6e-4, "fp32": 2e-6}

# A tally is this many float64 values for each thread, which are summed over the threads.
TALLY_SIZE = 2


def margin(precision: Precision) -> int:
    return round(QUANTILE / LIMITS[precision])


def most_magnified(precision: Precision, form: Form) -> int:
    """How many times larger than their spread the results of a layer in this form may be."""
    return round(LIMITS[precision] / USUAL_ERRORS[form])


def next_form(form: Form) -> Form:
    return FORMS[FORMS.index(form) + 1]


def arithmetic_of(form: Form) -> Arithmetic:
    return "fp32" if form == "fp32 direct" else form
