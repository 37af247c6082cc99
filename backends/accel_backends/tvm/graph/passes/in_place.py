"""Have a layer write its result over the residual that it adds, if nothing reads that afterwards.

Memory is then read once and written once. A result in another place must be fetched as well.
"""

import math
from collections.abc import Sequence

from ...runtime.plan import Buffer, Step, View


def run(buffers: Sequence[Buffer], steps: Sequence[Step]) -> dict[int, int]:
    """For each buffer that is to lie in another's place, the first that lay there.

    A kernel lists as "overwritable" the arguments that it reads only where it then writes.
    """

    def is_whole(view: View) -> bool:
        buffer = buffers[view.buffer]
        return buffer.kind == "arena" and buffer.size == math.prod(view.shape)

    last_use = {x.buffer: at for at, step in enumerate(steps) for x in (*step.args, step.out)}
    hosts: dict[int, int] = {}
    for at, step in enumerate(steps):
        out, read = step.out, [view.buffer for view in step.args]
        for view in (step.args[number] for number in step.attrs.get("overwritable", ())):
            is_free = last_use[view.buffer] == at and read.count(view.buffer) == 1
            is_alike = (view.offset, view.shape, view.steps) == (out.offset, out.shape, out.steps)
            if is_free and is_alike and is_whole(view) and is_whole(out):
                hosts[out.buffer] = hosts.get(view.buffer, view.buffer)
    return hosts
