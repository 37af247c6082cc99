"""The processor that a build is for, and the machines that can run or measure its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm

from accel.errors import AccelError

from ..target import describe, host_features, target_features
from .codegen import llvm_target
from .isa import InstructionSet, best_instruction_set

# Only bounds how finely generated schedules divide their work, so it suits any machine.
CORES = 16


def _host_model() -> str:
    return str(tvm.get_global_func("tvm.codegen.llvm.GetHostCPUName")())


@dataclass(frozen=True)
class Processor:
    isa: InstructionSet
    model: str
    # Whether the user named it. Otherwise it is this machine's.
    named: bool

    @classmethod
    def of(cls, target: str | Mapping[str, Any] | None) -> Processor | None:
        """None stands for one that the templates do not cover."""
        if not (isa := best_instruction_set(target_features(target))):
            return None
        description = {} if target is None else describe(target)
        model = description.get("mcpu", "generic" if "mattr" in description else "native")
        if model != "native":
            return cls(isa, str(model), named=True)
        return cls(isa, _host_model(), named=False)

    @property
    def is_here(self) -> bool:
        return self.model == _host_model() and not self.missing()

    @property
    def records_name(self) -> str:
        return f"{self.model}-{self.isa.name}"

    @property
    def target(self) -> tvm.target.Target:
        return llvm_target(self.isa, CORES)

    def missing(self) -> str | None:
        features = ", ".join(sorted(self.isa.features - host_features()))
        return f"a processor with {features}" if features else None

    def refusal(self, address: str, model: str) -> str | None:
        # The compiler has checked this machine, and a server without LLVM cannot say what it is.
        if address == "local" or model in ("", self.model):
            return None
        with contextlib.suppress(AccelError):
            if self.named and self.isa.features <= target_features(f"llvm -mcpu={model}"):
                return None
        return (
            f"The worker {address} is a {model}, which cannot measure for a {self.model}. "
            f'Pass target="llvm -mcpu={model}", or use other workers.'
        )
