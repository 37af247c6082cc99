"""Proposes schedules from TVM's generated space, by meta-schedule's evolutionary search.

Meta-schedule's own loop is not used: it saves a round only once all of it is measured, checks no
results, and stores failed trials as slow ones. Its database and model are refilled from our files.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import tvm
from tvm.s_tir import meta_schedule as ms

from ..records import GENERATED, Choice, canonical
from ..tir import traces
from .history import History

# The trials after which the model guides the search. Until then it samples at random.
WARM_UP = 16
GENERATIONS = 3
POPULATION_PER_TRIAL, MAX_POPULATION = 16, 512


@dataclass
class _Space:
    module: tvm.IRModule
    database: ms.Database = field(default_factory=ms.database.MemoryDatabase)
    learnt: set[str] = field(default_factory=set)


class GeneratedSearch:
    def __init__(self, target: tvm.target.Target, histories: list[History]) -> None:
        self._target, self._histories = target, histories
        self._threads = len(os.sched_getaffinity(0))
        # The data are few, so more threads would mostly wait for each other.
        trainers = max(self._threads // 4, 1)
        self._model = ms.cost_model.XGBModel(
            num_warmup_samples=WARM_UP, num_tuning_cores=trainers, early_stopping_rounds=10
        )
        self._spaces: dict[History, _Space] = {}

    def propose(self, history: History, count: int) -> Sequence[Choice]:
        if history not in self._spaces:
            if (anchor := history.site.anchor()) is None:
                return []
            self._spaces[history] = _Space(tvm.IRModule({"main": anchor}))
        space = self._spaces[history]
        if sum(len(each.of_space(generated=True)) for each in self._histories) >= WARM_UP:
            for each in self._spaces:
                self._learn(each)
        # TVM's search may offer again what an earlier round measured, so ask it for more.
        wanted = 2 * count + len(history.trials)
        guided = self._model.data_size >= WARM_UP
        population = min(POPULATION_PER_TRIAL * count, MAX_POPULATION) if guided else wanted
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=population,
            init_min_unmeasured=min(count, population // 2),
            genetic_num_iters=GENERATIONS if guided else 0,
        )
        context = self._context(space.module, strategy)
        context.pre_tuning(wanted, wanted, database=space.database, cost_model=self._model)
        found = (traces.to_json(c.sch) for c in context.generate_measure_candidates() or ())
        choices = ({"kernel": GENERATED, "tvm": tvm.__version__, "trace": each} for each in found)
        fresh = {name: c for c in choices if (name := canonical(c)) not in history.trials}
        return list(fresh.values())[:count]

    def _learn(self, history: History) -> None:
        space, candidates, results = self._spaces[history], [], []
        for record in history.of_space(generated=True):
            if record.name in space.learnt:
                continue
            space.learnt.add(record.name)
            try:
                schedule = traces.replay(space.module["main"], record.choice["trace"])
            except Exception:  # A damaged record, or one of an anchor that has since changed.
                continue
            times = [record.ratio] if record.ratio < math.inf else None
            candidates.append(ms.MeasureCandidate(schedule, []))
            results.append(ms.runner.RunnerResult(times, record.error))
            if times:
                workload = space.database.commit_workload(space.module)
                space.database.commit_tuning_record(
                    ms.database.TuningRecord(schedule.trace, workload, times)
                )
        if candidates:
            self._model.update(self._context(space.module, None), candidates, results)

    def _context(self, module: tvm.IRModule, strategy: ms.SearchStrategy | None) -> ms.TuneContext:
        """The constructor would parse every target's tensor intrinsics, which takes minutes."""
        # Named outright, since for AVX-512 TVM would add rules that need those intrinsics.
        rules = self._target.kind.name
        generator = ms.space_generator.PostOrderApply(
            sch_rules=rules, postprocs=rules, mutator_probs=rules
        )
        context = ms.TuneContext.__new__(ms.TuneContext)
        context.__init_handle_by_constructor__(
            tvm.get_global_func("s_tir.meta_schedule.TuneContext"),
            *(module, self._target, generator, strategy, "main", self._threads),
            -1,  # a random seed
            lambda *message: None,
        )
        tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(context)
        return context
