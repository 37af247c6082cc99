"""An x86 processor as a tuning target."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path

from accel.protocol import Workload

from ...cpu import codegen
from ...cpu.compiler import OBJECT, CpuCompiler
from ...cpu.kernels.generated import Generated
from ...cpu.kernels.launch import Launch
from ...cpu.sites import AttentionSite, LayerSite
from ...records import Choice
from ...tir import objects
from ..child import Children
from ..interface import Platform, Trial
from . import timer
from .trial import describe

BUILD_SECONDS = 60


class CpuPlatform(Platform):
    device = "cpu"

    def __init__(self, compiler: CpuCompiler, workloads: Sequence[Workload]) -> None:
        super().__init__(compiler, workloads)
        if workloads:
            compiler.choose_loop(workloads[0].context)
        self._isa, self._builders = compiler.isa, Children(codegen.__name__)

    def close(self) -> None:
        self._builders.close()

    def trial(self, site: LayerSite | AttentionSite, choice: Choice | None, folder: Path) -> Trial:
        state = self._compiler.state(tuned=lambda _: choice)
        trial = describe(site.node, state)
        # Candidates that differ only in run-time sizes share a library.
        name = hashlib.sha256(" ".join(state.launches).encode()).hexdigest()[:16]
        library = folder / f"{name}{objects.SUFFIX}"
        with self._locks.setdefault(name, threading.Lock()):
            if not library.exists():
                files = [self._object(launch, folder) for launch in state.launches.values()]
                timers = timer.write(state.launches.values(), library.with_suffix(".o"))
                objects.archive([*files, *timers], library)
        trial["library"] = str(library)
        return trial

    def _object(self, launch: Launch, folder: Path) -> Path:
        path = folder / f"{launch.symbol}.o"
        with self._locks.setdefault(launch.symbol, threading.Lock()):
            if not isinstance(launch.kernel, Generated):
                return self.compiled(launch) / OBJECT
            if not path.exists():
                with self._builders.borrow() as child:
                    arguments = launch, self._isa, path
                    child.call(codegen.compile_kernel, *arguments, timeout=BUILD_SECONDS)
            return path
