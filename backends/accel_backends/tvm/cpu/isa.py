"""The instruction sets that the kernel templates are written over."""

from dataclasses import dataclass, replace

from .formats import Arithmetic

# The values of `paired_rows` worth measuring, the likeliest first. With five rows LLVM spills.
PAIRED_ROWS = (4, 3)


@dataclass(frozen=True)
class InstructionSet:
    """A vector width, a register count and dot products of int16 and of bytes."""

    name: str
    features: frozenset[str]
    lanes: int
    registers: int
    dot: str
    byte_dot: str
    dot_accumulates: bool
    # The rows of the paired product's tile, or 0 for the plain loop. Results are the same.
    paired_rows: int = 0

    @property
    def tile_rows(self) -> int:
        return 6

    @property
    def tile_vectors(self) -> int:
        """As many as leave registers for one row of weights, a broadcast and a product."""
        return (self.registers - 2) // (self.tile_rows + 1)

    @property
    def panel(self) -> int:
        """The columns of one register tile."""
        return self.tile_vectors * self.lanes

    @property
    def plain(self) -> "InstructionSet":
        return replace(self, paired_rows=0)

    def pairs(self, arithmetic: Arithmetic) -> bool:
        return arithmetic == "int16" and self.paired_rows > 0

    def rows_for(self, arithmetic: Arithmetic) -> int:
        """The rows of the tile that products in this arithmetic use."""
        return self.paired_rows if self.pairs(arithmetic) else self.tile_rows


# Kernels are built for a feature set and not for a processor, so that builds can be shared.
_AVX2 = frozenset({"avx2", "fma", "bmi", "bmi2", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

# Best first.
INSTRUCTION_SETS = (
    InstructionSet(
        "avx512-vnni",
        _AVX512 | {"avx512vnni"},
        16,
        32,
        "avx512.vpdpwssd.512",
        "avx512.vpdpbusd.512",
        True,
    ),
    InstructionSet(
        "avx512", _AVX512, 16, 32, "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512", False
    ),
    InstructionSet(
        "avx-vnni", _AVX2 | {"avxvnni"}, 8, 16, "avx512.vpdpwssd.256", "avx512.vpdpbusd.256", True
    ),
    InstructionSet("avx2", _AVX2, 8, 16, "avx2.pmadd.wd", "avx2.pmadd.ub.sw", False),
)


def best_instruction_set(features: frozenset[str]) -> InstructionSet | None:
    """None stands for a processor that the templates do not cover."""
    return next((isa for isa in INSTRUCTION_SETS if isa.features <= features), None)
