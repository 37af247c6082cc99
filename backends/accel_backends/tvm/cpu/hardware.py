"""The processor that a build is for, and the machines that can run or measure its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel.errors import AccelError

from ..host import host_features, host_model
from .isa import InstructionSet, best_instruction_set

if TYPE_CHECKING:
    import tvm

# A neighbour on the same core can be steady too, so no measurement is kept for longer.
KEPT_SECONDS = 7 * 24 * 3600
# Only bounds how finely generated schedules divide their work, so it suits any machine.
CORES = 16


@dataclass(frozen=True)
class Processor:
    isa: InstructionSet
    model: str
    # Whether the user named it. Otherwise it is this machine's.
    named: bool

    @classmethod
    def of(cls, target: str | Mapping[str, Any] | None) -> Processor | None:
        """None stands for one that the templates do not cover."""
        features, description = (host_features(), {}) if target is None else _named(target)
        if not (isa := best_instruction_set(features)):
            return None
        model = description.get("mcpu", "generic" if "mattr" in description else "native")
        if model != "native":
            return cls(isa, str(model), named=True)
        return cls(isa, host_model(), named=False)

    @property
    def is_here(self) -> bool:
        return self.model == host_model() and not self.missing()

    @property
    def records_name(self) -> str:
        return f"{self.model}-{self.isa.name}"

    @property
    def target(self) -> tvm.target.Target:
        from .codegen import llvm_target

        return llvm_target(self.isa, CORES)

    def missing(self) -> str | None:
        features = ", ".join(sorted(self.isa.features - host_features()))
        return f"a processor with {features}" if features else None

    def refusal(self, address: str, model: str) -> str | None:
        # The compiler has checked this machine, and a server without LLVM cannot say what it is.
        if address == "local" or model in ("", self.model):
            return None
        with contextlib.suppress(AccelError):
            if self.named and self.isa.features <= _named(f"llvm -mcpu={model}")[0]:
                return None
        return (
            f"The worker {address} is a {model}, which cannot measure for a {self.model}. "
            f'Pass target="llvm -mcpu={model}", or use other workers.'
        )


def _named(target: str | Mapping[str, Any]) -> tuple[frozenset[str], dict[str, Any]]:
    """Its features and its description. Only a named target needs TVM to be imported."""
    from ..target import describe, target_features

    return target_features(target), describe(target)
