"""What is known of one task, from this run and from earlier ones."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..records import GENERATED, Record, Task, winners
from ..sites import Site

# A candidate must take at most this share of the time of the kernel that it replaces.
MARGIN = 0.97


@dataclass(eq=False)
class History:
    # How often the example runs each fused operator that has this task.
    sites: Counter[Site] = field(default_factory=Counter)
    trials: dict[str, Record] = field(default_factory=dict)
    verdicts: list[Record] = field(default_factory=list)
    # The default kernel's time.
    seconds: float | None = None

    @property
    def site(self) -> Site:
        """The one on which candidates are tried."""
        return self.sites.most_common(1)[0][0]

    @property
    def calls(self) -> int:
        return self.sites.total()

    @property
    def winner(self) -> Record | None:
        return next(iter(winners(self.verdicts)), None)

    @property
    def ratio(self) -> float:
        return winner.ratio if (winner := self.winner) else 1.0

    def of_space(self, generated: bool) -> list[Record]:
        return [r for r in self.trials.values() if (r.choice["kernel"] == GENERATED) == generated]

    def challenger(self) -> Record | None:
        """The best trial that seems to beat the kernel in use, and has no verdict yet."""
        judged = {record.name for record in self.verdicts}
        unjudged = (record for record in self.trials.values() if record.name not in judged)
        best = min(unjudged, key=lambda record: record.ratio, default=None)
        return best if best and best.ratio < MARGIN * self.ratio else None


def group(uses: Iterable[tuple[Site, int]]) -> dict[Task, History]:
    histories: dict[Task, History] = {}
    for site, calls in uses:
        histories.setdefault(site.task, History()).sites[site] += calls
    return histories


def restore(
    histories: dict[Task, History], trials: Sequence[Record], verdicts: Sequence[Record]
) -> int:
    """Take in earlier runs' records, and return how many candidates no longer fit."""
    unfit: set[tuple[Task, str]] = set()
    for record in verdicts:
        if history := histories.get(record.task):
            if history.site.fits(record.choice):
                history.verdicts.append(record)
            else:
                unfit.add((record.task, record.name))
    for record in trials:
        if history := histories.get(record.task):
            if history.site.is_current(record.choice) and (record.task, record.name) not in unfit:
                history.trials.setdefault(record.name, record)
            else:
                unfit.add((record.task, record.name))
    for history in histories.values():
        timed = (r for r in history.trials.values() if r.ratio < math.inf)
        if times := [record.default_seconds for record in timed if record.default_seconds]:
            history.seconds = statistics.median(times)
    return len(unfit)
