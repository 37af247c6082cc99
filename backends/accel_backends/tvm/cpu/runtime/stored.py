"""Packed weights that are mapped from the work folder, where they can be."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping

import torch

from accel.protocol import MappedBytes, Packing, Settings, Weight

from ...runtime.memory import Memory
from ...runtime.plan import Buffer
from ...runtime.weights import Pack, Prepared, PreparedWeights

# No setting of PyTorch's changes what these give.
_EXACT = {"weight", "pack", "astype", "concat", "reshape", "strided_slice", "permute_dims"}


class Storable(Prepared):
    """Its address changes when it moves between a file and memory."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer)
        self._buffer, self._own, self._is_first = buffer, self.tensor, True
        self.mapped: MappedBytes | None = None
        self.may_map = True

    def packing(
        self, code: object, weights: Mapping[str, Weight], pack: Pack | None, staging: Memory
    ) -> Packing:
        def make() -> memoryview:
            self._versions, data = None, staging.bytes[:size]
            self.tensor = data.view(self._dtype)
            Prepared._make(self, weights, pack)
            return data.numpy().data

        size, sources = self._buffer.bytes, [weights[name] for name in self._names]
        computes = any(step.op not in _EXACT for step in self._recipe)
        recipe = json.dumps([code, self._buffer, computes and _matmul_precision()], default=vars)
        return Packing(recipe, sources, size, make, self._is_first)

    def adopt(self, mapped: MappedBytes, weights: Mapping[str, Weight]) -> None:
        assert self.memory
        self.memory.release()
        self.tensor, self.mapped = torch.frombuffer(mapped.data, dtype=self._dtype), mapped
        self._versions, self._is_first = self._versions_in(weights), False

    def unmap(self) -> None:
        self._versions, self.tensor, self.mapped = None, self._own, None

    def _make(self, weights: Mapping[str, Weight], pack: Pack | None) -> None:
        self.unmap()
        super()._make(weights, pack)
        self._is_first = False


class StoredWeights(PreparedWeights):
    """`code` names the code that packs."""

    def __init__(self, settings: Settings, code: object) -> None:
        super().__init__(lambda x: Storable(x) if x.kind == "packed" and x.size else Prepared(x))
        self._stored, self._code = settings.stored, code

    def map(
        self, values: Iterable[Prepared], weights: Mapping[str, Weight], pack: Pack | None
    ) -> None:
        """Do this before `refresh`, which then makes only those that the folder does not take."""
        stale = [x for x in _storables(values) if x.may_map and x.is_stale(weights)]
        if not (stale and self._stored):
            return
        staging = Memory(max(value.tensor.nbytes for value in stale))
        packings = [value.packing(self._code, weights, pack, staging) for value in stale]
        for value, mapped in zip(stale, self._stored(packings), strict=True):
            if mapped:
                value.adopt(mapped, weights)

    def forget_changed_files(self) -> None:
        """Every build then refreshes its weights, and binds their addresses anew."""
        storables = _storables(self._values.values())
        changed = {test for test in file_tests(storables) if not test()}
        for value in storables:
            if value.mapped and value.mapped.is_unchanged in changed:
                value.unmap()
                value.may_map = False
        self._weights = None


def file_tests(values: Iterable[Prepared]) -> set[Callable[[], bool]]:
    """One for each file that holds some of these."""
    return {x.mapped.is_unchanged for x in _storables(values) if x.mapped}


def _matmul_precision() -> str:
    """torch 2.8 has only the older switch, which later ones refuse to mix with the newer."""
    matmul = getattr(torch.backends.mkldnn, "matmul", None)
    return matmul.fp32_precision if matmul else torch.get_float32_matmul_precision()


def _storables(values: Iterable[Prepared]) -> list[Storable]:
    return [value for value in dict.fromkeys(values) if isinstance(value, Storable)]
