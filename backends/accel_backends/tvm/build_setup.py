"""What a compiler's builds depend on: its checked options, hardware, tuning records and code."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from accel.errors import AccelError
from accel.machine import source_digest
from accel.protocol import Budget, Settings, Workload

from .tuned import TunedChoices

if TYPE_CHECKING:
    import tvm

# The tuner sits above the compilers, so the backend's entry point hands it in.
Tune = Callable[[Any, Sequence[Workload], Budget], object]


class Hardware(Protocol):
    @property
    def records_name(self) -> str:
        """Names the folder of tuning records, and so must never change."""

    @property
    def target(self) -> tvm.target.Target: ...

    def missing(self) -> str | None:
        """What this machine lacks to run the builds."""

    def refusal(self, address: str, model: str) -> str | None:
        """Why a machine's timings would not hold for this hardware, and what to do about it."""


class Setup:
    def __init__(
        self,
        settings: Settings,
        hardware: Hardware | None,
        code: Mapping[str, object],
        options: Sequence[str] = (),
    ) -> None:
        """`code` names the instructions in use. Without `hardware` PyTorch computes everything."""
        known = "dump_ir", *options
        if unknown := sorted(set(settings.options) - set(known), key=str):
            raise AccelError(
                f"Unknown option {unknown[0]!r} for the tvm backend. It knows: {', '.join(known)}."
            )
        if not isinstance(dump := settings.options.get("dump_ir", ""), str | os.PathLike):
            raise AccelError('The option "dump_ir" takes the path of a folder to write the IR to.')
        self.settings, self.hardware, self.dump = settings, hardware, os.fspath(dump)
        self.missing_hardware = hardware.missing() if hardware else None
        place = (settings.tuning_dir, hardware.records_name) if hardware else (None, "")
        self.tuned, here = TunedChoices(*place), Path(__file__).parent
        self.code_key = {"tvm": [version("apache-tvm"), version("apache-tvm-ffi")], **code}
        self.key = self.code_key | {
            "source": source_digest(here, here.with_name("shared")),
            "precision": settings.precision,
            "dump_ir": self.dump,
            "tuning": self.tuned.key,
        }
