"""Joins the parts of a sum that several blocks have worked out, within the same launch.

Each block writes its part to scratch memory and takes a ticket from its tile's counter. Whichever
gets the last ticket adds all the parts, in their own order, so the bits are the same in every run.
No block waits for another. The counters start at zero, and the last ticket puts one back to zero.
"""

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

from ...tir.builder import Expr, let, when
from ..runtime.device import COUNTERS
from .thread import Registers, Thread, as_real, barrier, loop, ptx, real, result, results, unrolled

MAX_TILES = COUNTERS


def scratch_bytes(sums: int) -> int:
    return 4 * (COUNTERS + sums)


def join(thread: Thread, sums: Registers, count: int, idle: Any, tile: Expr, split: Expr) -> Expr:
    """Return whether this block now has the whole of `sums`. `idle` is any shared memory."""
    scratch, is_whole = thread.scratch, Registers(1, "int32", fill=1)
    assert scratch
    splits = thread.sizes.splits

    def part(block: Expr, cell: Expr) -> Any:
        start = let(COUNTERS + block * count * thread.count + 4 * thread.number)
        return scratch + (start + 4 * cell * thread.count)

    with when(splits > 1):
        with unrolled(count // 4) as cell:
            part(tile * splits + split, cell).store(sums.run(4 * cell, 4))
        ptx("fence.acq_rel.gpu")
        barrier()
        last = tirx.Cast("uint32", splits - 1)
        with when(thread.number < 1):
            ticket = result("atom.global.inc.u32", "uint32", (scratch + tile).address, last)
            ptx("fence.acq_rel.gpu")
            ir.buffer_store(idle, ticket, [0])
        barrier()
        is_whole[0] = tirx.Cast("int32", tirx.EQ(idle[0], last))
        with when(is_whole[0] > 0):
            with unrolled(count) as cell:
                sums[cell] = real(0)
            with loop(tile * splits, (tile + 1) * splits) as block, unrolled(count // 4) as cell:
                # Past the multiprocessor's own cache, which other blocks' writes do not reach.
                words = results("ld.global.cg.v4.b32", 4, "uint32", part(block, cell).address)
                for i, bits in enumerate(words):
                    sums[4 * cell + i] += as_real(bits)
    return is_whole[0] > 0
