"""Which processor records belong to, and which machines may measure for it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm

from accel.errors import AccelError

from ..target import describe, target_features
from ..tuning.interface import Machine
from .isa import InstructionSet


@dataclass(frozen=True)
class Processor:
    isa: InstructionSet
    model: str
    # Whether the user named it. Otherwise it is this machine's.
    named: bool

    @classmethod
    def of(cls, target: str | Mapping[str, Any] | None, isa: InstructionSet) -> Processor:
        description = {} if target is None else describe(target)
        model = description.get("mcpu", "generic" if "mattr" in description else "native")
        if model != "native":
            return cls(isa, str(model), named=True)
        return cls(isa, str(tvm.get_global_func("tvm.codegen.llvm.GetHostCPUName")()), named=False)

    @property
    def name(self) -> str:
        return f"{self.model}-{self.isa.name}"

    def refusal(self, machine: Machine) -> str | None:
        address, model = machine["address"], machine["model"]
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
