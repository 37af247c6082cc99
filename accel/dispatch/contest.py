"""Which backend answers a call under backend="auto". That is settled anew on each device.

On a CPU it is the highest in rank. GPUs differ too much for a rank, so there each backend that
accepts the settings is timed on the component's first call, and the store keeps the winner.
"""

from __future__ import annotations

import contextlib
import functools

import torch

from accel import registry
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext
from accel.dispatch.executor import Executor
from accel.dispatch.race import hardware_name
from accel.dispatch.records import Record
from accel.errors import AccelError, UnsupportedError
from accel.support.lru import LruCache
from accel.support.timing import timed

TIMED_DEVICES = ("cuda",)
_RUNS, _KIND = 3, "races"


class Contest:
    """Stands in front of an `Executor` for each backend."""

    def __init__(self, config: Configuration, builds: Builds, record: Record) -> None:
        self._config, self._builds, self._record = config, builds, record
        self._first = self._latest = Executor(config, builds, record)
        self.key, self.keeps_within_memory = self._first.key, self._first.keeps_within_memory
        self._entrants: dict[torch.device, dict[str, Executor]] = {}
        self._winners: LruCache[str] = LruCache(32)

    @property
    def missing_hardware(self) -> str | None:
        return self._latest.missing_hardware

    @property
    def resizes(self) -> bool:
        return self._latest.resizes

    def outputs(self, context: CallContext, rehearsing: bool) -> list[torch.Tensor]:
        if not self._config.is_automatic or self._config.target is not None:
            return self._first.outputs(context, rehearsing)
        if (entrants := self._entrants.get(context.device)) is None:
            entrants = self._entrants[context.device] = self._enter(context.device)
        name = next(iter(entrants))
        if len(entrants) > 1:
            key = context.device, context.state.key
            name = self._winners.fetch(key, self._winner, entrants, context)
        self._record.backend, self._latest = name, entrants[name]
        return self._latest.outputs(context, rehearsing)

    def _enter(self, device: torch.device) -> dict[str, Executor]:
        config, is_timed = self._config, device.type in TIMED_DEVICES
        first, entrants = {config.backend_name: self._first}, dict[str, Executor]()
        if device == config.device and not is_timed:
            return first
        for name, backend in registry.ranked(device):
            with contextlib.suppress(AccelError):  # It does not accept the settings.
                if (name, device) == (config.backend_name, config.device):
                    entrants |= first
                elif is_timed or not entrants:
                    other = config.for_backend(name, backend, device)
                    entrants[name] = Executor(other, self._builds, self._record)
        return entrants or first  # Which will say why it cannot serve the device.

    def _winner(self, entrants: dict[str, Executor], context: CallContext) -> str:
        keys = {name: executor.key for name, executor in entrants.items()}
        key = ["backend", keys, torch.__version__, hardware_name(context.device), context.state.key]
        if stored := context.store.recall(_KIND, key):
            return stored
        seconds, refusal = {}, None
        for name, executor in entrants.items():
            self._builds.unload_all()  # Two backends' copies of the weights may not fit.
            self._record.backend = name
            run = functools.partial(executor.outputs, context, False)
            try:
                run()  # This builds, checks and records.
                seconds[name] = min(timed(run, context.device)[1] for _ in range(_RUNS))
            except UnsupportedError as error:
                refusal = refusal or (type(error), str(error))
        if refusal and not seconds:
            raise refusal[0](refusal[1])
        winner = min(seconds, key=seconds.__getitem__)
        with contextlib.suppress(OSError):  # Another process may have been the first to write.
            winner = context.store.remember(_KIND, key, lambda: winner, context.description)
        if winner != name:
            self._builds.unload_all()
        return winner
