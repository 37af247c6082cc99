"""Keeps the tally of attention in integers, whose rounding has three sources.

    weights and values   Each block adds the noise of a product.
    lost weight          Beside an attention sink, small weights all round down, which is a bias.
    scores               Their noise moves weight between keys, unless one key has all of it.

Each is a number for the query times the channel's step in V, in the units of the kernel's sums.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from ...runtime.cancellation import QUANTILE
from ...tir.builder import Expr, index, loop, when
from ...tir.formula import LOG2_E
from ..formats import FULL_GROUP_WORDS, NORM
from .functions import exp2
from .judge import Tally
from .pack_keys import Layout
from .thread import Pointer, Register, Worker, double, least, let, single

# A rounded score is taken to be off by at most this many standard deviations.
_DEVIATIONS = 3
# A smaller share of the weight is lost when the total is rounded, so assume this much.
_UNSEEN_SHARE = 1e-6
# Vectors of scratch memory.
JUDGED_ROWS = 4


@dataclass(frozen=True)
class Rounding:
    """The rounding of one vector of queries so far, rescaled as the running maximum grows."""

    variance: Pointer
    lost: Pointer
    peak: Pointer

    @classmethod
    def at(cls, start: Pointer, stride: int) -> "Rounding":
        return cls(start, start + stride, start + 2 * stride)

    def clear(self, worker: Worker) -> None:
        for each in (self.variance, self.lost, self.peak):
            each.store(worker.splat(0.0))

    def add_block(self, total: Expr, rounded: Expr, peak: Expr, old: Expr, new: Expr) -> None:
        """A block's weights sum to `total`, and to `rounded` once rounded. None is over `peak`."""
        variance = (total * peak + NORM**2) * (1 / 12)
        self.variance.store(self.variance.load() * old * old + variance * new * new)
        self.lost.store(self.lost.load() * old + (total - rounded) * new)
        self.peak.store(tirx.max(self.peak.load() * old, peak * new))


class AttentionJudge:
    def __init__(self, worker: Worker, layout: Layout, score_noise: float) -> None:
        self._worker, self._layout, self._score_noise = worker, layout, score_noise
        if layout.arithmetic == "int8" and worker.isa.dot_accumulates:  # A head is part of a group.
            self._score_noise *= math.sqrt(layout.used_key_words / FULL_GROUP_WORDS)
        self.tally = Tally(worker)

    def note_steps(self, sequence: Expr) -> None:
        """Store the largest quantisation step of any block, for each channel of V and for K."""
        worker, layout = self._worker, self._layout
        with loop(0, layout.value_stride + 1, worker.isa.lanes) as at:
            coarsest = Register(worker.splat(0.0))
            place = tirx.Select(
                at < layout.value_stride, layout.value_scales + at, index(layout.key_step)
            )
            with loop(worker.sizes.blocks) as block:
                steps = worker.tensors["packed"].row(sequence, block) + place
                coarsest.value = tirx.max(coarsest.value, steps.load())
            (worker.scratch["steps"] + at).store(coarsest.value)

    def judge(
        self, rounding: Rounding, step: Expr, total: Expr, sums: Pointer, count: Expr
    ) -> None:
        """Judge the first `count` of one vector of queries, each as a span."""
        worker, steps, size = self._worker, self._worker.scratch["steps"], self._layout.value_size
        below = let(self._noise(rounding, step, total) * worker.splat(single(worker.sizes.margin)))
        faint, sizes = Register(worker.splat(0.0)), Register(worker.splat(0.0))
        live, all_steps = Register(tirx.const(0, "int32")), Register(single(0))
        with loop(size) as channel:
            result = let(tirx.abs((sums + channel * worker.isa.panel).load()))
            value_step = let((steps + channel).scalar())
            faint.value += single(result < below * worker.splat(value_step))
            sizes.value += result
            live.value += tirx.Cast("int32", value_step > 0.0)
            all_steps.value += value_step
        limits = below * worker.splat(all_steps.value)
        staged = [worker.scratch["judged"] + i * worker.isa.lanes for i in range(JUDGED_ROWS)]
        for row, vector in zip(
            staged, (total, faint.value, sizes.value / total, limits / total), strict=True
        ):
            row.store(vector)
        # A query with every key masked gives zeros, which are exact.
        with loop(count) as query, when(tirx.Not((staged[0] + query).scalar() == 0.0)):
            faint_count, size_of_all, limit = (let((row + query).scalar()) for row in staged[1:])
            self.tally.count(faint_count, live.value)
            squares = [let(double(each) * double(each)) for each in (limit, size_of_all)]
            self.tally.weigh(*squares)
            if self._layout.arithmetic == "int8":
                self.tally.measure(*squares)
            self.tally.require(size_of_all + limit < math.inf)

    def _noise(self, rounding: Rounding, step: Expr, total: Expr) -> Expr:
        worker, layout, splat = self._worker, self._layout, self._worker.splat
        key_step = worker.scratch["steps"] + layout.value_stride
        deviation = let(step * key_step.splat() * self._score_noise)
        # The weight of all keys but the best, over the best one's.
        peak = let(rounding.peak.load())
        hidden = exp2(worker, tirx.min(deviation * (_DEVIATIONS * LOG2_E), splat(64.0)))
        rest = let((tirx.max(total / peak - 1.0, splat(0.0)) + _UNSEEN_SHARE) * hidden)
        moved = deviation * peak * tirx.min(rest, tirx.sqrt(rest))
        # That is too high where many keys share the weight, so a small deviation counts as none.
        is_small = deviation * splat(single(worker.sizes.margin)) < splat(QUANTILE)
        moved = let(tirx.Select(is_small, splat(0.0), tirx.min(moved, splat(1e12))))
        lost = let(rounding.lost.load())
        squared_value = splat(NORM**2 / single(least(layout.key_block, worker.sizes.keys)))
        return tirx.sqrt(rounding.variance.load() + (lost * lost + moved * moved) * squared_value)
