"""What the passes of a build for a processor share, beyond those of any build."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..graph.state import BuildState
from .isa import InstructionSet


@dataclass(kw_only=True)
class CpuState(BuildState):
    has_frames = claims_products = True
    isa: InstructionSet
    # The form that each of these layers has moved to.
    moved: Mapping[str, str] = field(default_factory=dict)
    is_quantised: bool = False  # Whether any weight is.
