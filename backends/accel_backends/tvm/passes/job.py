"""What the passes of one build share."""

from dataclasses import dataclass, field

from accel.protocol import Precision

from ..isa import InstructionSet
from ..kernels.launch import Launch


@dataclass
class Job:
    templates: InstructionSet | None
    precision: Precision
    # One launch of each kernel that the module calls, by symbol.
    launches: dict[str, Launch] = field(default_factory=dict)

    @property
    def isa(self) -> InstructionSet:
        assert self.templates, "only the kernel passes need an instruction set"
        return self.templates
