"""What the passes of one build share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from accel.protocol import Precision

from ..records import Choice
from ..sites import Site
from ..tir.launch import BaseLaunch


@dataclass
class BuildState:
    precision: Precision
    # A site's tuned kernel, or None for its default.
    tuned: Callable[[Site], Choice | None] = lambda site: None
    # The form that each of these layers has moved to, on a target that has forms.
    moved: Mapping[str, str] = field(default_factory=dict)
    # Without kernels for the target nothing is fused, and PyTorch computes every operator.
    has_kernels: bool = True
    # Whether its convolutions can have a window in time.
    has_frames: ClassVar[bool] = False
    # Whether it has kernels for what the pass `claim_products` finds.
    claims_products: ClassVar[bool] = False
    # A folder that gets the IR after each pass.
    dump: Path | None = None
    # One launch of each kernel that the plan calls, by symbol.
    launches: dict[str, Any] = field(default_factory=dict)
    # One for each use of an operator that can be tuned.
    sites: list[Site] = field(default_factory=list)

    def choose(self, site: Site) -> Choice | None:
        self.sites.append(site)
        return self.tuned(site)

    def register(self, launch: BaseLaunch) -> dict[str, Any]:
        """Have the kernel built, and return what the runtime needs to call it."""
        self.launches.setdefault(launch.symbol, launch)
        return launch.attrs
