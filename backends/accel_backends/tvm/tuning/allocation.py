"""Spends trials where the time goes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from accel.protocol import Budget

from .history import History

# A task's rounds start this small and double, so that a short job reaches many tasks.
FIRST_ROUND = 4
# The generated space's odds beside the templates': before any of its trials, and at worst.
FIRST_PROMISE, LEAST_PROMISE = 0.6, 0.01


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
        """The task and space with the most time to save for each trial that they have had."""
        budget, left = self._budget, self._budget.trials - self.spent
        rates = {history: _generated_rate(history) for history in self._histories}
        best_rate = max((rate for rate in rates.values() if rate is not None), default=None)

        def worth(arm: tuple[History, bool]) -> float:
            history, generated = arm
            seconds, promise = (history.seconds or 0) * history.ratio, 1.0
            if generated:
                rate = best_rate if rates[history] is None else rates[history]
                speed = math.inf if rate is None else rate * seconds / history.site.flops
                promise = max(min(speed**2, FIRST_PROMISE), LEAST_PROMISE)
            tried = len(history.of_space(generated))
            return history.calls * seconds * promise / (tried + FIRST_ROUND)

        arms = [
            (history, generated)
            for history in self._histories
            for generated in (False, True)
            if history.seconds
            and len(history.trials) < budget.trials_per_task
            and (history, generated) not in self._exhausted
        ]
        if left <= 0 or not arms:
            return None
        history, generated = max(arms, key=worth)
        wanted = max(FIRST_ROUND, machines, len(history.of_space(generated)))
        room = budget.trials_per_task - len(history.trials)
        return Round(history, generated, min(wanted, budget.trials_per_round, room, left))


def _generated_rate(history: History) -> float | None:
    """The FLOPs a second of the task's best generated kernel, if it has tried any."""
    ratios = [record.ratio for record in history.of_space(generated=True)]
    if not ratios or not history.seconds:
        return None
    return history.site.flops / (history.seconds * min(ratios))
