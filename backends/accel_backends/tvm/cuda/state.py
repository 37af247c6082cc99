"""What the passes of one build for a GPU share."""

from dataclasses import dataclass, field
from typing import Any

from accel.protocol import Precision

from ..tuning.interface import Choose
from .kernels.launch import Launch
from .sites import Site


@dataclass
class CudaState:
    precision: Precision
    choose: Choose = lambda site: None
    # One launch of each kernel that the plan calls, by symbol.
    launches: dict[str, Launch] = field(default_factory=dict)
    # One for each use of an operator.
    sites: list[Site] = field(default_factory=list)

    has_kernels = True

    def register(self, launch: Launch) -> dict[str, Any]:
        """Have the kernel built, and return what the runtime needs to launch it."""
        self.launches.setdefault(launch.symbol, launch)
        return launch.attrs
