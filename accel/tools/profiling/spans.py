"""The profiler's flat list of events as a tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.autograd import DeviceType

from accel.tools.profiling.marks import Place

# A "kernel" has a `KernelNote`. A "scope" is any other named range, such as a user's own.
Kind = Literal["module", "operator", "kernel", "scope"]


@dataclass(slots=True, eq=False)
class Span:
    """Times are in nanoseconds. `launched` holds the GPU events that it started."""

    name: str
    kind: Kind
    start: int
    end: int
    event: Any
    place: Place | None = None
    children: list[Span] = field(default_factory=list)
    launched: list[Any] = field(default_factory=list)

    def walk(self) -> Iterator[Span]:
        waiting = [self]
        while waiting:
            yield (span := waiting.pop())
            waiting += reversed(span.children)


def tree(events: list[Any], places: Mapping[str, Place], whole: str) -> Span:
    """Return the span named `whole`, with all that its thread did meanwhile."""
    first = next(event for event in events if event.name() == whole)
    root, thread = _span(first, places), first.start_thread_id()
    spans, on_gpu = [], []
    for event in events:
        if event.device_type() != DeviceType.CPU:
            on_gpu += [] if event.is_user_annotation() else [event]
        # Calls of CUDA's own functions are linked to the operator that made them.
        elif event.start_thread_id() == thread and not event.linked_correlation_id():
            spans.append(root if event is first else _span(event, places))
    spans = [span for span in spans if root.start <= span.start < root.end and span is not root]
    spans.sort(key=lambda span: (span.start, -span.end))

    stack = [root]
    for span in spans:
        while span.start >= stack[-1].end:
            stack.pop()
        span.end = min(span.end, stack[-1].end)
        stack[-1].children.append(span)
        stack.append(span)
    if on_gpu:
        launchers = {span.event.correlation_id(): span for span in spans if span.kind != "scope"}
        for event in on_gpu:
            if event.start_ns() >= root.start:
                launchers.get(event.linked_correlation_id(), root).launched.append(event)
    return root


def is_pytorchs(name: str) -> bool:
    """Whether a name is that of an operator in PyTorch's dispatcher, such as "aten::mm"."""
    return "::" in name


def _span(event: Any, places: Mapping[str, Place]) -> Span:
    name, start, end = event.name(), event.start_ns(), event.end_ns()
    if place := places.get(name):
        return Span(place.label, "module", start, end, event, place)
    if is_pytorchs(name) and not event.is_user_annotation():
        return Span(name, "operator", start, end, event)
    return Span(name, "kernel" if "kernel" in event.kwinputs() else "scope", start, end, event)
