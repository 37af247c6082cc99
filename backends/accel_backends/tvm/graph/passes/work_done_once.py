"""Find the steps of a plan that a call may not have to take, or may take for half of its batch.

A *stage* is the steps that depend on the same inputs, the main one not among them. That one is the
latents or the tokens, and the others often stay as they are from call to call, as a prompt does.

The halves of a guided batch are equal until they meet the prompt. So a heavy step that lacks some
of the inputs is *halvable*: the runtime looks at its operands before it computes both halves.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...runtime.dtypes import torch_dtype
from ...runtime.plan import Buffer, Stage, Step, View
from ..operators import has_state

# Time is counted in the bytes that could be copied meanwhile.
FLOPS_PER_BYTE, PYTHON_BYTES = 32, 2**17
# Work is spared only where it takes so many times as long as comparing and storing do.
LEAST_GAIN = 3


def run(buffers: Sequence[Buffer], steps: list[Step]) -> list[Stage]:
    """Changes the kind of the buffers that are kept, and marks the halvable steps."""
    inputs = [number for number, buffer in enumerate(buffers) if buffer.kind == "input"]
    # A KV cache is an input that no buffer shows.
    if len(inputs) < 2 or any(x.op.endswith("attend") or "cache" in x.attrs for x in steps):
        return []
    _mark_halvable(buffers, inputs, steps)
    main = _main_input(buffers, inputs, steps)
    needs = _inputs_needed(inputs, main, steps)
    groups = defaultdict(list)
    for number, step in enumerate(steps):
        if main not in needs[step.out.buffer] and buffers[step.out.buffer].kind == "arena":
            groups[needs[step.out.buffer]].append(number)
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


def _main_input(buffers: Sequence[Buffer], inputs: Sequence[int], steps: Sequence[Step]) -> int:
    """Where the largest result comes from, by way of each step's largest operand.

    Of operands of one size the last counts, since that is a layer's residual.
    """
    # For each buffer, the size of its largest part and that part's source.
    sources = {number: (0, number) for number in inputs}
    for step in steps:
        if live := [view for view in reversed(step.args) if view.buffer in sources]:
            _, source = sources[max(live, key=functools.partial(_bytes, buffers)).buffer]
            part = _bytes(buffers, step.out), source
            sources[step.out.buffer] = max(sources.get(step.out.buffer, part), part)
    results = (part for number, part in sources.items() if buffers[number].kind == "output")
    return max(results, default=(0, inputs[0]))[1]


def _mark_halvable(buffers: Sequence[Buffer], inputs: Sequence[int], steps: list[Step]) -> None:
    """Only what is written so far counts here, as a skip connection lies in a later buffer."""
    needs = defaultdict(set, {number: {number} for number in inputs})
    every = {view.buffer for step in steps for view in step.args}.intersection(inputs)
    packings: dict[int, int] = {}
    for number, step in enumerate(steps):
        needed = set().union(*(needs[view.buffer] for view in step.args))
        needs[step.out.buffer] |= needed
        if step.attrs.get("batched") and not step.attrs["flops"]:
            packings[step.out.buffer] = number
        elif needed < every and _is_worth_halving(buffers, step):
            # Packing leaves gaps in its result, which are equal only if they are copied.
            for at in (*(packings[x.buffer] for x in step.args if x.buffer in packings), number):
                steps[at] = replace(steps[at], attrs=steps[at].attrs | {"halvable": True})


def _inputs_needed(
    inputs: Sequence[int], main: int, steps: Sequence[Step]
) -> dict[int, frozenset[int]]:
    """For each buffer. A part of a concatenation may be read before another is written."""
    needs: dict[int, frozenset[int]] = defaultdict(frozenset, {n: frozenset([n]) for n in inputs})
    for step in steps:
        if has_state(step.op, step.attrs):
            needs[step.out.buffer] = needs[main]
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
