"""What the passes of one build for a GPU share."""

from dataclasses import dataclass

from ..graph.state import BuildState
from .hardware import Gpu


@dataclass(kw_only=True)
class CudaState(BuildState):
    gpu: Gpu
