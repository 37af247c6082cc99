"""Proposes parameters for our templates. One XGBoost model learns from every task's trials."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xgboost

from ..records import Choice, canonical
from ..sites import Site
from .history import History

# Fewer trials than this teach the model nothing.
WARM_UP = 8
# One proposal in this many is random, so that the search also explores.
RANDOM_EVERY = 4
FAILED_RATIO = 4.0
_MODEL = {"max_depth": 5, "eta": 0.2, "min_child_weight": 1, "nthread": 1, "verbosity": 0}
_TREES = 40


def _family(choice: Choice) -> tuple[str, ...]:
    return tuple(value for _, value in sorted(choice.items()) if isinstance(value, str))


def _numbers(prefix: str, fields: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in fields.items():
        if isinstance(value, str):
            numbers[f"{prefix}.{name}={value}"] = 1.0
        else:
            numbers[f"{prefix}.{name}"] = math.prod(value) if isinstance(value, list) else value
    return numbers


def _features(site: Site, choices: Iterable[Choice]) -> list[dict[str, float]]:
    task = json.loads(site.task.shape) | {"operator": site.task.operator, "flops": site.flops}
    shared = _numbers("task", task)
    return [shared | _numbers("choice", choice) for choice in choices]


class TemplateSearch:
    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = histories
        self._random = random.Random()

    def propose(self, history: History, count: int) -> list[Choice]:
        """Each template that the task has not tried comes first, and then the model's picks."""
        seen = {_family(record.choice) for record in history.of_space(generated=False)}
        picks, rest = [], []
        for choice in history.site.space():
            if _family(choice) not in seen:
                seen.add(_family(choice))
                picks.append(choice)
            elif canonical(choice) not in history.trials:
                rest.append(choice)
        self._random.shuffle(rest)
        if rest and len(picks) < count:
            rest = [rest[i] for i in np.argsort(self._predict(history.site, rest), kind="stable")]
        while rest and len(picks) < count:
            explore = len(picks) % RANDOM_EVERY == RANDOM_EVERY - 1
            picks.append(rest.pop(self._random.randrange(len(rest)) if explore else 0))
        return picks[:count]

    def _predict(self, site: Site, choices: Sequence[Choice]) -> np.ndarray:
        """The logarithm of each one's time over the default's."""
        rows, labels = [], []
        for history in self._histories:
            known = history.of_space(generated=False)
            rows += _features(history.site, (record.choice for record in known))
            labels += [math.log(min(record.ratio, FAILED_RATIO)) for record in known]
        if len(labels) < WARM_UP:
            return np.zeros(len(choices))
        rows += _features(site, choices)
        names = sorted(set().union(*rows))
        table = np.array([[row.get(name, 0.0) for name in names] for row in rows], float)
        model = xgboost.train(_MODEL, xgboost.DMatrix(table[: len(labels)], labels), _TREES)
        return model.predict(xgboost.DMatrix(table[len(labels) :], nthread=1))
