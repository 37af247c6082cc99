"""Find the steps of a plan that a call may not have to take, or may take for half of its batch.

A *stage* is the steps that depend on the same inputs, the first not among them. That one is the
latents or the tokens, and the others often stay as they are from call to call, as a prompt does.

The halves of a guided batch are equal until they meet the prompt. So a heavy step that lacks some
of the inputs is *halvable*: the runtime looks at its operands before it computes both halves.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...runtime.dtypes import torch_dtype
from ...runtime.plan import Buffer, Stage, Step, View

# Time is counted in the bytes that could be copied meanwhile.
FLOPS_PER_BYTE, PYTHON_BYTES = 32, 2**17
# Work is spared only where it takes so many times as long as comparing and storing do.
LEAST_GAIN = 3


def run(buffers: Sequence[Buffer], steps: list[Step]) -> list[Stage]:
    """Changes the kind of the buffers that are kept, and marks the halvable steps."""
    inputs = [number for number, buffer in enumerate(buffers) if buffer.kind == "input"]
    # A KV cache is an input that no buffer shows.
    if len(inputs) < 2 or any(step.op == "attend" or "cache" in step.attrs for step in steps):
        return []
    needs, groups = _inputs_needed(inputs, steps), defaultdict(list)
    every = frozenset().union(*(needs[step.out.buffer] for step in steps))
    batched = ((at, step) for at, step in enumerate(steps) if step.attrs.get("batched"))
    packings = {step.out.buffer: at for at, step in batched if not step.attrs["flops"]}
    for number, step in enumerate(steps):
        needed = needs[step.out.buffer]
        if inputs[0] not in needed and buffers[step.out.buffer].kind == "arena":
            groups[needed].append(number)
        elif needed < every and _is_worth_halving(buffers, step):
            # Packing leaves gaps in its result, which are equal only if they are copied.
            packers = [packings[x.buffer] for x in step.args if x.buffer in packings]
            for at in (*packers, number):
                steps[at] = replace(steps[at], attrs=steps[at].attrs | {"halvable": True})
    readers = defaultdict(set)
    for number, step in enumerate(steps):
        for view in step.args:
            readers[view.buffer].add(number)
    stages = []
    for needed, numbers in groups.items():
        own, written = set(numbers), {steps[number].out.buffer for number in numbers}
        kept = sorted(buffer for buffer in written if not readers[buffer] <= own)
        cost = sum(buffers[number].bytes for number in (*needed, *kept)) + PYTHON_BYTES
        if sum(_work(buffers, steps[number]) for number in numbers) >= LEAST_GAIN * cost:
            stages.append(Stage(sorted(needed), numbers, kept))
            for number in kept:
                buffers[number].kind = "kept"
    return stages


def _inputs_needed(inputs: Sequence[int], steps: Sequence[Step]) -> dict[int, frozenset[int]]:
    """For each buffer. A part of a concatenation may be read before another is written."""
    needs: dict[int, frozenset[int]] = defaultdict(frozenset, {n: frozenset([n]) for n in inputs})
    while True:
        read, is_stale = set[int](), False
        for step in steps:
            read.update(view.buffer for view in step.args)
            before = needs[step.out.buffer]
            needs[step.out.buffer] = before.union(*(needs[view.buffer] for view in step.args))
            is_stale |= step.out.buffer in read and needs[step.out.buffer] != before
        if not is_stale:
            return needs


def _bytes(buffers: Sequence[Buffer], view: View) -> int:
    buffer = buffers[view.buffer]
    return min(math.prod(view.shape), buffer.size) * torch_dtype(buffer.dtype).itemsize


def _work(buffers: Sequence[Buffer], step: Step) -> int:
    moved = sum(_bytes(buffers, view) for view in (*step.args, step.out))
    flops = step.attrs.get("flops", 0)
    return moved + flops // FLOPS_PER_BYTE + PYTHON_BYTES * (step.op != "kernel")


def _is_worth_halving(buffers: Sequence[Buffer], step: Step) -> bool:
    """A kernel that can do half lists, as "batched", those of its numbers that count the batch."""
    if not step.attrs.get("batched") or step.out.shape[0] % 2:
        return False
    live = (view for view in (*step.args, step.out) if not buffers[view.buffer].recipe)
    cost = sum(_bytes(buffers, view) for view in live) + 2 * PYTHON_BYTES
    return step.attrs["flops"] // FLOPS_PER_BYTE >= LEAST_GAIN * cost
