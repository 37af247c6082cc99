"""Builds one component: import, optimise, plan, compile the kernels, link."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from accel.errors import AccelError
from accel.protocol import Context, Settings

from . import codegen
from .frontend import export_module, module_of
from .isa import best_instruction_set
from .kernels.launch import Launch
from .passes import plan_memory
from .passes.job import Job
from .pipeline import optimise
from .runtime.plan import Plan
from .runtime.program import Program
from .runtime.weights import PreparedWeights
from .target import host_features, target_features

OPTIONS = ("dump_ir",)
PLAN, LIBRARY, OBJECT = "plan.json", "kernels.so", "kernel.o"


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _validate(settings: Settings) -> None:
    if unknown := sorted(set(settings.options) - set(OPTIONS), key=str):
        raise AccelError(
            f"Unknown option {unknown[0]!r} for the tvm backend. It knows: {', '.join(OPTIONS)}."
        )
    if not isinstance(settings.options.get("dump_ir", ""), str | os.PathLike):
        raise AccelError('The option "dump_ir" takes the path of a folder to write the IR to.')
    if settings.precision == "int8":
        raise AccelError('The tvm backend has no int8 kernels. Use precision "auto" or "fp32".')
    if settings.device.type != "cpu":
        raise AccelError(
            f"The tvm backend runs only on the CPU so far, and the model is on {settings.device}. "
            'Move it with `.to("cpu")`, or choose another backend.'
        )


class TvmCompiler:
    def __init__(self, settings: Settings) -> None:
        _validate(settings)
        self._precision = settings.precision
        self._isa = best_instruction_set(target_features(settings.target))
        self._dump = os.fspath(settings.options.get("dump_ir", ""))
        self._weights = PreparedWeights()
        self._code_key = {
            "isa": self._isa.name if self._isa else None,
            "tvm": [version("apache-tvm"), version("apache-tvm-ffi")],
            "source": _source_digest(),
        }
        self.key = self._code_key | {"precision": self._precision, "dump_ir": self._dump}
        missing = sorted(self._isa.features - host_features()) if self._isa else []
        self.missing_hardware = f"a processor with {', '.join(missing)}" if missing else None

    def build(self, context: Context, folder: Path) -> None:
        job, dump = Job(self._isa, self._precision), self._dump_folder()
        plan = plan_memory.run(optimise(module_of(context), job, dump))
        plan.save(folder / PLAN)
        if dump:
            shutil.copy(folder / PLAN, dump / PLAN)
        if job.launches:
            launches = context.progress(list(job.launches.values()), "kernels")
            codegen.link([self._object(context, job, each) for each in launches], folder / LIBRARY)

    def load(self, context: Context, folder: Path) -> Program:
        return Program(Plan.load(folder / PLAN), folder / LIBRARY, self._weights)

    def export(self, context: Context, file: Path) -> None:
        export_module(context, file)

    def _object(self, context: Context, job: Job, launch: Launch) -> Path:
        def make(folder: Path) -> None:
            # LLVM ends the process when a write fails, so it must not meet a full work folder.
            with tempfile.TemporaryDirectory() as staging:
                staged = Path(staging, OBJECT)
                codegen.compile_kernel(launch, job.isa).write_to_file(str(staged), "o")
                shutil.copy(staged, folder)

        return context.cached("kernels", self._code_key | {"kernel": launch.symbol}, make) / OBJECT

    def _dump_folder(self) -> Path | None:
        if not self._dump:
            return None
        try:
            Path(self._dump).mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="build-", dir=self._dump))
        except OSError as error:
            raise AccelError(
                f"Cannot write the IR to {self._dump}: {error.strerror}. Give the option "
                '"dump_ir" a folder that you can write to.'
            ) from error
