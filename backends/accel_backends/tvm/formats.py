"""The packed form of a product's operands, on which the kernels and the weight packer agree.

Operands are stored in 32-bit words: one fp32 value, or two int16 neighbours along the summed
axis. An int16 row or column is scaled to a 2-norm of `NORM`, and its scale is kept beside it. By
Cauchy-Schwarz no int32 sum can then overflow, whatever the data, so nothing needs calibration.

Weights are stored as [panel][point][word][column]. A panel holds the columns of one register
tile, a point is one of Winograd's products, and the row after the last word holds the scales.
"""

from typing import Literal

Arithmetic = Literal["int16", "fp32"]

VALUES_PER_WORD: dict[Arithmetic, int] = {"int16": 2, "fp32": 1}
NORM = 32000.0
# Added to each sum of squares, so that zeros and squares that underflow get a safe scale.
SQUARES_FLOOR = 1e-32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
