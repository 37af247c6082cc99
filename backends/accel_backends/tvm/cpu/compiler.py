"""Builds one component: import, optimise, plan, compile the kernels, link."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import tvm

from accel.errors import AccelError
from accel.machine import source_digest
from accel.protocol import Budget, Context, Item, Settings, Workload

from ..graph.frontend import export_module, module_of
from ..graph.passes import plan_memory
from ..graph.pipeline import FORM_PASSES, FUSION_PASSES, optimise, run_passes
from ..runtime.memory import Keeper
from ..runtime.plan import Plan
from ..runtime.weights import PreparedWeights
from ..target import host_features, target_features
from ..tuning.choices import Choices
from . import codegen, driver
from .isa import InstructionSet, best_instruction_set
from .kernels.generated import Generated
from .kernels.launch import Launch
from .processor import Processor
from .runtime.movable import MovableProgram
from .runtime.program import Program
from .state import CpuState

if TYPE_CHECKING:
    from ..tuning.summary import Summary

OPTIONS = ("dump_ir",)
PLAN, LIBRARY, OBJECT = "plan.json", "kernels.so", "kernel.o"
# The module before its products have their forms, from which a move starts.
FUSED = "fused.json.zlib"
MAX_COMPILERS = 8


def code_versions() -> dict[str, object]:
    source = source_digest(Path(__file__).parents[1], Path(__file__).parents[2] / "shared")
    return {"tvm": [version("apache-tvm"), version("apache-tvm-ffi")], "source": source}


def validate(settings: Settings, options: Sequence[str] = OPTIONS) -> None:
    if unknown := sorted(set(settings.options) - set(options), key=str):
        raise AccelError(
            f"Unknown option {unknown[0]!r} for the tvm backend. It knows: {', '.join(options)}."
        )
    if not isinstance(settings.options.get("dump_ir", ""), str | os.PathLike):
        raise AccelError('The option "dump_ir" takes the path of a folder to write the IR to.')


def require_measurable(missing_hardware: str | None, budget: Budget) -> None:
    if missing_hardware and budget.tracker is None:
        raise AccelError(
            f"Tuning for this target needs {missing_hardware}. Run the job on such a "
            "machine, or reach one with `tracker`."
        )


def dump_folder(dump: str) -> Path | None:
    if not dump:
        return None
    try:
        Path(dump).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="build-", dir=dump))
    except OSError as error:
        raise AccelError(
            f"Cannot write the IR to {dump}: {error.strerror}. Give the option "
            '"dump_ir" a folder that you can write to.'
        ) from error


def compile_each(
    context: Context, compile_one: Callable[[Item], Path], launches: Collection[Item]
) -> list[Path]:
    """On threads, since nearly all the time goes to native code that lets go of Python's lock."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILERS))
    try:
        pending = [pool.submit(compile_one, launch) for launch in launches]
        return [each.result() for each in context.progress(pending, "kernels")]
    finally:
        pool.shutdown(cancel_futures=True)


class TvmCompiler:
    def __init__(self, settings: Settings) -> None:
        validate(settings)
        if settings.device.type != "cpu":
            raise AccelError(
                f"A CPU target needs the model on the CPU, and it is on {settings.device}. "
                'Move it with `.to("cpu")`, or choose another backend.'
            )
        self._precision = settings.precision
        self._isa = best_instruction_set(target_features(settings.target))
        self._dump = os.fspath(settings.options.get("dump_ir", ""))
        self._weights, self._keeper = PreparedWeights(), Keeper()
        self._tuning_dir = settings.tuning_dir
        self._processor = Processor.of(settings.target, self._isa) if self._isa else None
        self._choices = (
            Choices.read(self._tuning_dir, self._processor.name) if self._processor else Choices()
        )
        self._code_key = code_versions() | {"isa": self._isa.name if self._isa else None}
        self.key = self._code_key | {
            "precision": self._precision,
            "dump_ir": self._dump,
            "tuning": self._choices.key,
        }
        missing = sorted(self._isa.features - host_features()) if self._isa else []
        self.missing_hardware = f"a processor with {', '.join(missing)}" if missing else None

    def build(self, context: Context, folder: Path) -> None:
        state, dump = self._state({}), dump_folder(self._dump)
        module = optimise(module_of(context, state.has_kernels), state, dump, FUSION_PASSES)
        plan = self._finish(context, module, state, folder, dump)
        if plan.movable:
            (folder / FUSED).write_bytes(zlib.compress(tvm.ir.save_json(module).encode(), 1))

    def load(self, context: Context, folder: Path) -> MovableProgram:
        # It is read now, since the folder may be pruned before a layer moves.
        fused = (folder / FUSED).read_bytes() if (folder / FUSED).exists() else b""
        return MovableProgram(self._program(folder), functools.partial(self._replan, fused))

    def _state(self, moved: Mapping[str, str]) -> CpuState:
        return CpuState(self._isa, self._precision, self._choices.choose, moved)

    def _finish(
        self,
        context: Context,
        module: tvm.IRModule,
        state: CpuState,
        folder: Path,
        dump: Path | None,
    ) -> Plan:
        """Write the plan and the kernels of a module whose operators are fused."""
        plan = plan_memory.run(run_passes(FORM_PASSES * state.has_kernels, module, state, dump))
        plan.save(folder / PLAN)
        if dump:
            shutil.copy(folder / PLAN, dump / PLAN)
        if state.launches:
            compile_one = functools.partial(self._object, context, state.isa)
            objects = compile_each(context, compile_one, state.launches.values())
            templates = [x for x in state.launches.values() if not isinstance(x.kernel, Generated)]
            with tempfile.TemporaryDirectory() as staging:
                objects.append(driver.write(templates, Path(staging, OBJECT)))
                codegen.link(objects, folder / LIBRARY)
        return plan

    def _program(self, folder: Path) -> Program:
        return Program(Plan.load(folder / PLAN), folder / LIBRARY, self._weights, self._keeper)

    def _replan(self, fused: bytes, context: Context, moved: Mapping[str, str]) -> Program:
        def make(folder: Path) -> None:
            module = tvm.ir.load_json(zlib.decompress(fused).decode())
            self._finish(context, module, self._state(moved), folder, None)

        key = [self.key, hashlib.sha256(fused).hexdigest(), dict(moved)]
        return self._program(context.cached("builds", key, make))

    def export(self, context: Context, file: Path) -> None:
        export_module(context, file)

    def tune(self, workloads: Sequence[Workload], budget: Budget) -> Summary:
        from ..tuning.cpu.platform import CpuPlatform
        from ..tuning.job import tune

        if not (processor := self._processor):
            raise AccelError(
                "There is nothing to tune for this target: without AVX2, PyTorch's kernels compute "
                "everything. Compile for it without tuning."
            )
        require_measurable(self.missing_hardware, budget)

        def compile_template(launch: Launch) -> Path:
            return self._object(workloads[0].context, processor.isa, launch)

        with contextlib.closing(CpuPlatform(processor, self._precision, compile_template)) as cpu:
            return tune(cpu, workloads, budget, self._tuning_dir)

    def _object(self, context: Context, isa: InstructionSet, launch: Launch) -> Path:
        def make(folder: Path) -> None:
            # LLVM ends the process when a write fails, so it must not meet a full work folder.
            with tempfile.TemporaryDirectory() as staging:
                staged = Path(staging, OBJECT)
                codegen.compile_kernel(launch, isa, staged)
                shutil.copy(staged, folder)

        return context.cached("kernels", self._code_key | {"kernel": launch.symbol}, make) / OBJECT
