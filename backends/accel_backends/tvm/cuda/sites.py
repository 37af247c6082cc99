"""Each product's default schedule, and the other schedules that can serve it."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from ..records import Choice, Task
from ..sites import Site
from ..tir.formula import Formula
from ..tir.geometry import AttentionShape
from .kernels.attention import Attention, Head, attention
from .kernels.gemm import TILES, Product, gemm
from .kernels.launch import Launch

Shapes = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class CudaSite(Site):
    """`shapes` are those of the kernel's tensors. `dtypes` leaves out the product's operands."""

    shapes: Shapes
    dtypes: tuple[str, ...]
    multiprocessors: int

    template: ClassVar[str]

    @abc.abstractmethod
    def schedules(self) -> Sequence[Any]:
        """The legal ones, with the default first."""

    @abc.abstractmethod
    def scheduled(self, schedule: Any) -> Launch: ...

    @property
    def tolerance(self) -> float:
        """Schedules differ only in the order of sums, but the result may be rounded to 16 bits."""
        return 8e-3 if "bfloat16" in self.launch().dtypes.values() else 2e-3

    @property
    def flops(self) -> int:
        return self.launch().flops

    def space(self) -> list[Choice]:
        return [{"kernel": self.template, **asdict(each)} for each in self.schedules()]

    def launch(self, choice: Choice | None = None) -> Launch:
        return self.scheduled(self.schedules()[self.space().index(choice) if choice else 0])


@dataclass(frozen=True)
class ProductSite(CudaSite):
    product: Product
    epilogue: Formula

    template = "gemm"

    @property
    def task(self) -> Task:
        return Task.of("layer", asdict(self.product))

    @property
    def label(self) -> str:
        p = self.product
        kind = "conv {}x{}".format(*p.window) if p.windowed else "dense"
        return f"{kind} {p.channels}->{p.columns * p.parts} on {p.batch}x{p.pixels}, {p.arithmetic}"

    def schedules(self) -> Sequence[Any]:
        return list(dict.fromkeys((self.product.default_tile(self.multiprocessors), *TILES)))

    def scheduled(self, schedule: Any) -> Launch:
        splits = self.product.splits(schedule, self.multiprocessors)
        return gemm(self.product, schedule, splits, self.epilogue, self.dtypes)


@dataclass(frozen=True)
class AttentionSite(CudaSite):
    """`mask_rows` is any mask's (heads, queries)."""

    head: Head
    shape: AttentionShape
    scale: float
    mask_rows: tuple[int, int] | None

    template = "attention"

    @property
    def task(self) -> Task:
        sizes = self.shape._asdict()
        return Task.of("attention", asdict(self.head) | sizes | {"masked": bool(self.mask_rows)})

    @property
    def label(self) -> str:
        sizes = "x".join(map(str, (*self.shape, self.head.key_size)))
        return f"attention {sizes}, {self.head.arithmetic}"

    def schedules(self) -> Sequence[Any]:
        default, *others = self.head.blockings
        if self.scheduled(default).blocks >= self.multiprocessors:
            return [default, *others]
        return list(dict.fromkeys((replace(default, warps=2), default, *others)))

    def scheduled(self, schedule: Any) -> Launch:
        kernel = Attention(self.head, schedule, self.scale, self.mask_rows is not None)
        return attention(kernel, self.shape, self.mask_rows or (1, 1), self.dtypes)
