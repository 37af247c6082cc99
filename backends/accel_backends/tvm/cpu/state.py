"""What the passes of one build share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from accel.protocol import Precision

from ..tuning.interface import Choose
from .isa import InstructionSet
from .kernels.launch import Launch


@dataclass
class CpuState:
    templates: InstructionSet | None
    precision: Precision
    choose: Choose = lambda site: None
    # The form that each of these layers has moved to.
    moved: Mapping[str, str] = field(default_factory=dict)
    # One launch of each kernel that the module calls, by symbol.
    launches: dict[str, Launch] = field(default_factory=dict)

    @property
    def has_kernels(self) -> bool:
        return self.templates is not None

    @property
    def isa(self) -> InstructionSet:
        assert self.templates, "only the kernel passes need an instruction set"
        return self.templates
