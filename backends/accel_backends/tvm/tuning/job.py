"""A tuning job: extract the tasks, time their defaults, then search a round at a time."""

from __future__ import annotations

import contextlib
import importlib.util
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from accel.errors import AccelError
from accel.protocol import Budget, Workload

from .. import records
from ..build_setup import Hardware
from ..compiler import TvmCompiler
from .allocation import Allocation
from .bench import Bench
from .clock import Clock
from .cpu.platform import CpuPlatform
from .cuda.platform import CudaPlatform
from .generated_search import GeneratedSearch
from .history import History, group, restore
from .machines import Machines, OutOfTimeError
from .summary import Summary, time_left
from .tracker import Tracker

# The first round waits this long at most for the tasks to be timed.
HEAD_START_SECONDS = 5
_PLATFORMS: dict[str, Any] = {"llvm": CpuPlatform, "cuda": CudaPlatform}


def tune(compiler: TvmCompiler, workloads: Sequence[Workload], budget: Budget) -> Summary:
    hardware, tuning_dir = compiler.hardware, compiler.settings.tuning_dir
    if hardware is None:
        raise AccelError(
            "There is nothing to tune for this target: without AVX2, PyTorch's kernels compute "
            "everything. Compile for it without tuning."
        )
    if compiler.missing_hardware and budget.tracker is None:
        raise AccelError(
            f"Tuning for this target needs {compiler.missing_hardware}. Run the job on such a "
            "machine, or reach one with `tracker`."
        )
    if tuning_dir is None:
        raise AccelError("Tuning needs a work folder to keep its records in.")
    if importlib.util.find_spec("xgboost") is None:
        raise AccelError("Tuning needs XGBoost. Install it with `pip install xgboost-cpu`.")
    name, clock = hardware.records_name, Clock(budget.seconds)
    folder, kind = records.folder_of(tuning_dir, name), hardware.target.kind.name
    tracker = None if budget.tracker is None else Tracker.open(budget.tracker)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="accel-tune-", ignore_cleanup_errors=True) as builds,
            contextlib.closing(_PLATFORMS[kind](compiler, workloads)) as platform,
            contextlib.closing(Machines(platform, tracker, clock.deadline)) as machines,
        ):
            with clock.phase("extracting"):
                tasks = group(
                    (s, w.calls) for w in workloads for s in compiler.sites(w.context, w.moved)
                )
                trials, torn_trials = records.read(tuning_dir, name, records.TRIALS)
                verdicts, torn_verdicts = records.read(tuning_dir, name, records.VERDICTS)
                unfit = restore(tasks, trials, verdicts)
            histories = sorted(tasks.values(), key=lambda h: -h.calls * h.site.flops)
            earlier = sum(len(history.trials) for history in histories)
            bench = Bench(platform, machines, clock, Path(builds))
            log = records.Log(tuning_dir, name)
            with contextlib.suppress(OutOfTimeError):
                _Search(histories, hardware, machines, bench, clock, log).run(budget)
    except OSError as error:
        raise AccelError(
            f"Tuning cannot write its files: {error}. Finished trials are kept. Check that "
            f"{folder} and {tempfile.gettempdir()} are writable and have room, and run it again."
        ) from error
    unused = dict(unfit_records=unfit, unreadable_lines=torn_trials + torn_verdicts)
    findings = list(dict.fromkeys(w.finding for w in workloads if w.finding))
    return Summary.of(
        histories, clock, folder=folder, earlier_trials=earlier, findings=findings, **unused
    )


@dataclass
class _Search:
    histories: list[History]
    hardware: Hardware
    machines: Machines
    bench: Bench
    clock: Clock
    log: records.Log

    def run(self, budget: Budget) -> None:
        with self.clock.phase("searching"):
            from .template_search import TemplateSearch

        templates = TemplateSearch(self.histories)
        generated = GeneratedSearch(self.hardware.target, self.histories)
        allocation, untimed = Allocation(self.histories, budget), deque(self.histories)
        total = min(budget.trials, budget.trials_per_task * len(self.histories))
        done, timing, searching = min(allocation.spent, total), 0.0, 0.0
        with tqdm(
            desc="accel: tuning", total=total, initial=done, unit="trial", leave=False
        ) as bar:
            while not self.clock.expired:
                bar.set_postfix_str(self._status(len(untimed)))
                step, now = allocation.next_round(self.machines.count()), self.clock.elapsed
                # A large model's defaults take minutes to build, so the search does not wait.
                if untimed and (not step or timing < HEAD_START_SECONDS + 3 * searching):
                    self._time_default(untimed.popleft())
                    timing += self.clock.elapsed - now
                    continue
                if not step:
                    return
                search = generated if step.generated else templates
                with self.clock.phase("searching"):
                    choices = search.propose(step.history, step.size)
                if not choices:
                    allocation.exhaust(step)
                    continue
                for record in self.bench.trials(step.history, choices):
                    self.log.append(records.TRIALS, record)
                    step.history.trials[record.name] = record
                    bar.update()
                self._confirm(step.history)
                searching += self.clock.elapsed - now

    def _status(self, untimed: int) -> str:
        if untimed:
            return f"{len(self.histories) - untimed} of {len(self.histories)} tasks timed"
        return f"{1 / time_left(self.histories):.2f}x so far"

    def _time_default(self, history: History) -> None:
        """Time the default kernel, and confirm any fast trial that an interrupted run left."""
        history.seconds = history.seconds or self.bench.time_default(history)
        self._confirm(history)

    def _confirm(self, history: History) -> None:
        while challenger := history.challenger():
            verdict = self.bench.verdict(history, challenger.choice)
            self.log.append(records.VERDICTS, verdict)
            history.verdicts.append(verdict)
            if self.clock.expired:
                return
