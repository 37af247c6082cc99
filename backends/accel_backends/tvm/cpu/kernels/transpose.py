"""A copy that exchanges rows and columns, as between channels first and channels last.

PyTorch's copy reads one value of each cache line at a time. This one turns square tiles in
registers. Both sides must be at least a vector long: the last tile overlaps the one before it.
"""

from dataclasses import dataclass

from ...tir.builder import loop
from .launch import Launch
from .thread import Worker, chunks, divide, least, let, transposed

# How far a thread goes along the longer side before it turns to the next tiles of the shorter one.
BLOCK = 256
AHEAD = 64


@dataclass(frozen=True)
class Transpose:
    """Tiles follow each other along the longer side, which is the rows if the input is `tall`."""

    tall: bool

    def emit(self, worker: Worker) -> None:
        n, lanes = worker.sizes, worker.isa.lanes
        x, out = worker.tensors["x"], worker.tensors["out"]
        short, long = (n.columns, n.rows) if self.tall else (n.rows, n.columns)
        blocks = chunks(long, BLOCK)
        with loop(*worker.share(n.batch * blocks)) as task:
            batch, block = divide(task, blocks)
            span = let(block * BLOCK), let(least((block + 1) * BLOCK, long))
            with loop(0, short, lanes) as across, loop(*span, lanes) as along:
                corner = let(least(along, long - lanes)), let(least(across, short - lanes))
                row, column = corner if self.tall else corner[::-1]
                # Each of these lines lies too far from the last for the processor to foresee it.
                down, right = (AHEAD, 0) if self.tall else (0, AHEAD)
                for i in range(lanes):
                    (x.row(batch, row + down + i) + column + right).prefetch()
                    (out.row(batch, column + right + i) + row + down).prefetch()
                tile = [let((x.row(batch, row + i) + column).load()) for i in range(lanes)]
                for i, vector in enumerate(transposed(tile)):
                    (out.row(batch, column + i) + row).store(vector)


def transpose(batch: int, rows: int, columns: int) -> Launch:
    sizes = dict(batch=batch, rows=rows, columns=columns)
    return Launch(Transpose(rows > columns), ("x",), (batch, columns, rows), sizes)
