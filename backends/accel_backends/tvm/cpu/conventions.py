"""What the runtime must know of some kernels, whose own modules import TVM."""

from typing import NamedTuple


class BlockSize(NamedTuple):
    values: int
    bytes: int


# The formats that `kernels/decoders` reads.
BLOCKS = {
    "float32": BlockSize(16, 64),
    "bfloat16": BlockSize(16, 32),
    "float16": BlockSize(16, 32),
    "float8_e4m3fn": BlockSize(16, 16),
    "float8_e5m2": BlockSize(16, 16),
    "int8": BlockSize(16, 16),
    "Q4_0": BlockSize(32, 18),
    "Q8_0": BlockSize(32, 34),
    "Q4_K": BlockSize(256, 144),
    "Q5_K": BlockSize(256, 176),
    "Q6_K": BlockSize(256, 210),
}
# The first sizes of `kernels/pack_weights`, which the runtime sets to pack some rows of a tensor.
# The last four are for int8.
PER_CALL = ("panels", "parts", "columns", "first_row", "scales", "zeros", "groups", "group_bits")
# The first tensors of a kernel that uses the KV cache.
CACHE = ("keys", "values", "mask", "tokens")
# How the symbols of `kernels/narrow_matvec` begin.
NARROW_KERNEL = "NarrowMatVec"
