"""The packed form of a product's operands, on which the kernels and the weight packer agree.

Operands are stored in 32-bit words: one fp32 value, or two int16 or four int8 neighbours along the
summed axis. An int16 row or column is scaled to a 2-norm of `NORM`, and its scale is kept beside
it. By Cauchy-Schwarz no int32 sum can then overflow, whatever the data, so nothing needs
calibration.

In int8 each group of `GROUP_WORDS` words has a scale of its own. It holds the first two bytes of
the words, and the last two, to a norm whose product with the other operand's fits int16. With VNNI
a group is twice as long, in the same room, and its scale takes its largest value to 127.

An int16 scale is followed by two notes for `kernels/paired_product`: a term that corrects its sums,
and the peak, which is the largest size among the paired values. Weights have them on every
processor, so that either loop can read them.

A row is its words and then its scales. Weights are stored as [panel][point][word][column]. A panel
holds the columns of one register tile, and a point is one of Winograd's products. After the last
word comes a row of scales or, in int8, after each group a row of scales and one of offsets.
Winograd's fp32 weights are not scaled, but keep int16's scales, from which their noise follows.
"""

from typing import Literal, NamedTuple

from ..runtime.layout import ceil_div

Arithmetic = Literal["int8", "int16", "fp32"]


class Bounds(NamedTuple):
    norm: float
    largest: float


VALUES_PER_WORD: dict[Arithmetic, int] = {"int8": 4, "int16": 2, "fp32": 1}
NORM = 32000.0
# No scale is smaller, so that its inverse is finite. Only zeros have a scale of 0.
LEAST_SCALE = 2.0**-126

# An int16 row's or column's notes, in their order after its last word.
NOTES = SCALE, TERM, PEAK = range(3)
# The paired product takes this many words a step: one as it is, and then a pair.
STEP_WORDS = 3

GROUP_WORDS, GROUP_EXTRA_ROWS = 32, 2
GROUP_VALUES = GROUP_WORDS * VALUES_PER_WORD["int8"]
# Rounding 64 values adds at most 4 to a norm, and 199 * 164 < 2**15. Weights stop at 64, since
# vpmaddubsw saturates where two products exceed int16.
ROW_BOUNDS, COLUMN_BOUNDS = Bounds(195.0, 127.0), Bounds(160.0, 64.0)
# With VNNI only the largest value is bounded. Normal values then have about this norm.
FULL_GROUP_WORDS = 2 * GROUP_WORDS
FULL_BOUNDS = Bounds(487.0, 127.0)


def extra_words(arithmetic: Arithmetic, words: int) -> int:
    """How many follow a row's own."""
    return {"int8": ceil_div(words, GROUP_WORDS), "int16": len(NOTES), "fp32": 1}[arithmetic]


def panel_rows(arithmetic: Arithmetic, words: int) -> int:
    return words + extra_words(arithmetic, words) * (
        GROUP_EXTRA_ROWS if arithmetic == "int8" else 1
    )
