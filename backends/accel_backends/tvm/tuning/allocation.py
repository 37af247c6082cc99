"""Spends trials where the time goes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from accel.protocol import Budget

from .history import History

# A task's rounds start this small and double, so that a short job reaches many tasks.
FIRST_ROUND = 4
# The weight of the generated space, where the templates' is 1: before any trial, and at worst.
FIRST_WEIGHT, LEAST_WEIGHT = 0.6, 0.01


@dataclass(frozen=True)
class Round:
    history: History
    generated: bool
    size: int


class Allocation:
    def __init__(self, histories: Sequence[History], budget: Budget) -> None:
        self._histories, self._budget = histories, budget
        self._exhausted: set[tuple[History, bool]] = set()

    @property
    def spent(self) -> int:
        return sum(len(history.trials) for history in self._histories)

    def exhaust(self, last: Round) -> None:
        self._exhausted.add((last.history, last.generated))

    def next_round(self, machines: int) -> Round | None:
        """The task and space that take the most time, relative to the trials they have had."""
        budget, left = self._budget, self._budget.trials - self.spent
        rates = {history: _generated_rate(history) for history in self._histories}
        best_rate = max((rate for rate in rates.values() if rate is not None), default=None)

        def worth(option: tuple[History, bool]) -> float:
            history, generated = option
            seconds, weight = (history.seconds or 0) * history.ratio, 1.0
            if generated:
                rate = best_rate if rates[history] is None else rates[history]
                speed = math.inf if rate is None else rate * seconds / history.site.flops
                weight = max(min(speed**2, FIRST_WEIGHT), LEAST_WEIGHT)
            tried = len(history.of_space(generated))
            return history.calls * seconds * weight / (tried + FIRST_ROUND)

        options = [
            (history, generated)
            for history in self._histories
            for generated in (False, True)
            if history.seconds
            and len(history.trials) < budget.trials_per_task
            and (history, generated) not in self._exhausted
        ]
        if left <= 0 or not options:
            return None
        history, generated = max(options, key=worth)
        wanted = max(FIRST_ROUND, machines, len(history.of_space(generated)))
        task_left = budget.trials_per_task - len(history.trials)
        return Round(history, generated, min(wanted, budget.trials_per_round, task_left, left))


def _generated_rate(history: History) -> float | None:
    """The FLOPs a second of the task's best generated kernel, if it has tried any."""
    ratios = [record.ratio for record in history.of_space(generated=True)]
    if not ratios or not history.seconds:
        return None
    return history.site.flops / (history.seconds * min(ratios))
