"""A linear layer whose rows fall into runs, each with its own matrix, as in a mixture of experts.

"runs" has two rows: where each run ends, and its matrix's number. The matrices are packed as one
layer's weights, each in whole panels. All threads share each run's product, which is `gemm`'s.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..bound import TALLY_SIZE
from .launch import TALLY, Kernel, Launch
from .thread import Register, Worker, double, least, let


@dataclass(frozen=True)
class Experts:
    product: Kernel
    rows: str  # The name of the tensor that it multiplies.

    def emit(self, worker: Worker) -> None:
        n, tensors = worker.sizes, worker.tensors
        done = Register(index(0))
        # Each product leaves its own tally, and they are added up.
        cells = tensors[TALLY].row(0, worker.number) if TALLY in tensors else None
        totals = [(cells + at, Register(double(0))) for at in range(TALLY_SIZE)] if cells else []
        with loop(n.runs) as run:
            end, matrix = (
                let(tirx.Cast("int64", (tensors["runs"].row(0, at) + run).scalar()))
                for at in (0, 1)
            )
            start, stop = let(done.value), let(least(end, n.pixels))
            with when(start < stop):
                self.product.emit(self._within(worker, start, stop, matrix))
                for cell, total in totals:
                    total.value += cell.scalar()
                done.value = stop
        for cell, total in totals:
            cell.store(total.value)

    def _within(self, worker: Worker, start: Expr, stop: Expr, matrix: Expr) -> Worker:
        """The same thread, for which one run is the whole layer."""
        tensors = dict(worker.tensors)
        places = {
            "weights": (matrix * worker.sizes.panels, 0),
            self.rows: (0, start),
            "out": (0, start),
        }
        for name, place in places.items():
            tensors[name] = replace(tensors[name], start=tensors[name].row(*place).fixed())
        sizes = SimpleNamespace(**vars(worker.sizes) | {"pixels": let(stop - start)})
        return replace(worker, tensors=tensors, sizes=sizes)


def experts(product: Launch, runs: int, panels: int) -> Launch:
    """`product` is for all the rows and one matrix, which has so many `panels`."""
    return replace(
        product,
        kernel=Experts(product.kernel, rows=product.inputs[-1]),
        inputs=(*product.inputs, "runs"),
        sizes=product.sizes | dict(runs=runs, panels=panels),
        claims=False,  # A thread may start on the next run while another is still in this one.
    )
