"""An x86 processor as a tuning target."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from accel.protocol import Context, Precision

from ...cpu import codegen
from ...cpu.isa import InstructionSet
from ...cpu.kernels.generated import Generated
from ...cpu.kernels.launch import Launch
from ...cpu.processor import Processor
from ...cpu.sites import AttentionSite, LayerSite
from ...cpu.state import CpuState
from ...graph.frontend import module_of
from ...graph.pipeline import optimise
from ..child import Children
from ..interface import Choice, Site, Trial
from . import builder, stopwatch
from .trial import describe

BUILD_SECONDS = 60
# Only bounds how finely generated schedules divide their work, so it suits any machine.
CORES = 16


class CpuPlatform:
    device = "cpu"

    def __init__(
        self,
        processor: Processor,
        precision: Precision,
        template_object: Callable[[Launch], Path],
    ) -> None:
        """`template_object` compiles through the store, where later builds find the result."""
        self.name, self.refusal = processor.name, processor.refusal
        self.target = codegen.llvm_target(processor.isa, cores=CORES)
        self._isa: InstructionSet = processor.isa
        self._precision, self._template_object = precision, template_object
        self._builders = Children(builder.__name__)
        self._locks: dict[str, threading.Lock] = {}

    def close(self) -> None:
        self._builders.close()

    def sites(self, context: Context) -> list[Site]:
        sites: list[Site] = []
        optimise(module_of(context), CpuState(self._isa, self._precision, choose=sites.append))
        return sites

    def trial(self, site: LayerSite | AttentionSite, choice: Choice | None, folder: Path) -> Trial:
        state = CpuState(self._isa, self._precision, choose=lambda _: choice)
        trial = describe(site.node, state)
        # Candidates that differ only in run-time sizes share a library.
        name = hashlib.sha256(" ".join(state.launches).encode()).hexdigest()[:16]
        library = folder / f"{name}.so"
        with self._locks.setdefault(name, threading.Lock()):
            if not library.exists():
                objects = [self._object(launch, folder) for launch in state.launches.values()]
                timers = stopwatch.write(state.launches.values(), library.with_suffix(".o"))
                codegen.link([*objects, *timers], library)
        trial["library"] = str(library)
        return trial

    def _object(self, launch: Launch, folder: Path) -> Path:
        kernel, path = launch.kernel, folder / f"{launch.symbol}.o"
        with self._locks.setdefault(launch.symbol, threading.Lock()):
            if not isinstance(kernel, Generated):
                return self._template_object(launch)
            if not path.exists():
                arguments = asdict(kernel.anchor), kernel.trace, launch.symbol, self._isa.name
                with self._builders.borrow() as child:
                    child.call(builder.build, *arguments, str(path), timeout=BUILD_SECONDS)
            return path
