"""A tuning job: extract the tasks, time their defaults, then search a round at a time."""

from __future__ import annotations

import contextlib
import importlib.util
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from accel.errors import AccelError
from accel.protocol import Budget, Workload

from . import records
from .allocation import Allocation
from .bench import Bench
from .clock import Clock
from .generated_search import GeneratedSearch
from .history import History, group, restore
from .interface import Platform
from .machines import Machines, OutOfTimeError
from .summary import Summary, time_left
from .tracker import Tracker

# The first round waits this long at most for the tasks to be timed.
HEAD_START_SECONDS = 5


def tune(
    platform: Platform, workloads: Sequence[Workload], budget: Budget, tuning_dir: Path | None
) -> Summary:
    if tuning_dir is None:
        raise AccelError("Tuning needs a work folder to keep its records in.")
    if importlib.util.find_spec("xgboost") is None:
        raise AccelError("Tuning needs XGBoost. Install it with `pip install xgboost-cpu`.")
    clock, folder = Clock(budget.seconds), records.folder_of(tuning_dir, platform.name)
    tracker = None if budget.tracker is None else Tracker.open(budget.tracker)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="accel-tune-", ignore_cleanup_errors=True) as builds,
            contextlib.closing(Machines(platform, tracker, clock.deadline)) as machines,
        ):
            with clock.phase("extracting"):
                tasks = group((s, w.calls) for w in workloads for s in platform.sites(w.context))
                trials, torn_trials = records.read(tuning_dir, platform.name, records.TRIALS)
                verdicts, torn_verdicts = records.read(tuning_dir, platform.name, records.VERDICTS)
                unfit = restore(tasks, trials, verdicts)
            histories = sorted(tasks.values(), key=lambda h: -h.calls * h.site.flops)
            earlier = sum(len(history.trials) for history in histories)
            bench = Bench(platform, machines, clock, Path(builds))
            log = records.Log(tuning_dir, platform.name)
            with contextlib.suppress(OutOfTimeError):
                _Job(histories, platform, machines, bench, clock, log).run(budget)
    except OSError as error:
        raise AccelError(
            f"Tuning cannot write its files: {error}. Finished trials are kept. Check that "
            f"{folder} and {tempfile.gettempdir()} are writable and have room, and run it again."
        ) from error
    return Summary.of(histories, clock, folder, earlier, unfit, torn_trials + torn_verdicts)


@dataclass
class _Job:
    histories: list[History]
    platform: Platform
    machines: Machines
    bench: Bench
    clock: Clock
    log: records.Log

    def run(self, budget: Budget) -> None:
        with self.clock.phase("searching"):
            from .template_search import TemplateSearch

        templates = TemplateSearch(self.histories)
        generated = GeneratedSearch(self.platform, self.histories)
        allocation, unseen = Allocation(self.histories, budget), deque(self.histories)
        total = min(budget.trials, budget.trials_per_task * len(self.histories))
        done, surveying, searching = min(allocation.spent, total), 0.0, 0.0
        with tqdm(
            desc="accel: tuning", total=total, initial=done, unit="trial", leave=False
        ) as bar:
            while not self.clock.expired:
                bar.set_postfix_str(self._status(len(unseen)))
                step, now = allocation.next_round(self.machines.count()), self.clock.elapsed
                # A large model's defaults take minutes to build, so the search does not wait.
                if unseen and (not step or surveying < HEAD_START_SECONDS + 3 * searching):
                    self._survey(unseen.popleft())
                    surveying += self.clock.elapsed - now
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
                self._judge(step.history)
                searching += self.clock.elapsed - now

    def _status(self, unseen: int) -> str:
        if unseen:
            return f"{len(self.histories) - unseen} of {len(self.histories)} tasks timed"
        return f"{1 / time_left(self.histories):.2f}x so far"

    def _survey(self, history: History) -> None:
        """Time the default kernel, and judge any lead that an interrupted run left."""
        history.seconds = history.seconds or self.bench.time_default(history)
        self._judge(history)

    def _judge(self, history: History) -> None:
        while challenger := history.challenger():
            verdict = self.bench.verdict(history, challenger.choice)
            self.log.append(records.VERDICTS, verdict)
            history.verdicts.append(verdict)
            if self.clock.expired:
                return
