"""What the passes of a build for a processor share, beyond those of any build."""

from dataclasses import dataclass

from ..graph.state import BuildState
from .isa import InstructionSet


@dataclass(kw_only=True)
class CpuState(BuildState):
    has_frames = claims_products = True
    isa: InstructionSet
    # The kinds of layer that oneDNN computes faster on this processor.
    library: frozenset[str] = frozenset()
    is_quantised: bool = False  # Whether any weight is.
