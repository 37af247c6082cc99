"""One call of a kernel, as the passes, the code generators and the runtimes see it."""

import hashlib
from typing import Any


class BaseLaunch:
    """`kernel` is a frozen dataclass. `sizes` arrive at run time, and do not change its code."""

    kernel: Any
    shape: tuple[int, ...]
    sizes: dict[str, int]
    flops: int

    @property
    def code_key(self) -> object:
        """All that the machine code depends on."""
        return self.kernel

    @property
    def symbol(self) -> str:
        digest = hashlib.sha256(repr(self.code_key).encode()).hexdigest()[:12]
        return f"{type(self.kernel).__name__}_{digest}"

    @property
    def dtype(self) -> str:
        """The result's."""
        return "float32"

    @property
    def numbers(self) -> list[int]:
        """The kernel's integer arguments. Each tensor's two strides follow them."""
        return list(self.sizes.values())

    @property
    def attrs(self) -> dict[str, Any]:
        """What the runtime and the profiler need to know."""
        return {"symbol": self.symbol, "numbers": self.numbers, "flops": self.flops}
