"""Sharing a recorded call's time among rows, so that each moment is counted once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from accel.tools.profiling import operators
from accel.tools.profiling.marks import Place
from accel.tools.profiling.origins import modules_of
from accel.tools.profiling.spans import Kind, Span

BETWEEN = "(between operators)"
IDLE = "(GPU idle)"
_NANOSECOND = 1e-9


@dataclass(frozen=True)
class Row:
    """The calls of one operator, from one module, on one shape. docs/profile.md has each field."""

    component: str
    phase: str
    operator: str
    module: str = ""
    shapes: str = ""
    schedule: str = ""
    arithmetic: str = ""
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0
    executed_flops: int = 0


class Attribution:
    """`costs` is the profiler's time for each kind of event, which falls in the span around it.

    With `on_gpu`, a row's time is that of the kernels that it launched.
    """

    def __init__(
        self, root: Span, weights: Mapping[int, str], costs: Mapping[Kind, float], on_gpu: bool
    ) -> None:
        self._weights, self._costs, self._on_gpu = weights, costs, on_gpu
        self._entries: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
        self.calls: Counter[tuple[str, str]] = Counter()
        self.modules: dict[Span, str] = {}
        assert root.place
        self._enter(root, root.place)

    def rows(self) -> list[Row]:
        rows = [merged(each) for each in self._entries.values()]
        rows = [replace(row, seconds=max(row.seconds, 0.0)) for row in rows]
        return [row for row in rows if row.seconds or not self._on_gpu]

    def _enter(self, span: Span, place: Place) -> None:
        section = place.component, place.phase
        inner = list(self._within(span, section))
        # A bare module's whole call and its component's are one.
        if not place.module and not any(each.place == place for each in inner):
            self.calls[section] += 1
        is_flat = not place.module and all(each.place is None for each in inner)
        modules = self._by_weights(inner) if is_flat else {}
        for each in inner:
            if each.place is None:
                self._add_operator(each, section, modules.get(each, place.module))
            elif each.place.module and each.place.component == place.component:
                self._enter(each, each.place._replace(phase=place.phase))
            else:
                self._enter(each, each.place)

    def _within(self, span: Span, section: tuple[str, str]) -> Iterator[Span]:
        """Yield the modules and outermost operators, and add a row for the time between them."""
        left = span.end - span.start - sum(each.end - each.start for each in span.children)
        seconds = left * _NANOSECOND - sum(self._costs[each.kind] for each in span.children)
        self._add(Row(*section, BETWEEN, seconds=_launched([span]) if self._on_gpu else seconds))
        for child in span.children:
            if child.kind == "scope" or (child.kind == "operator" and _is_wrapper(child)):
                yield from self._within(child, section)
            else:
                yield child

    def _by_weights(self, spans: list[Span]) -> dict[Span, str]:
        kernels = [span for span in spans if span.kind == "kernel"]
        # Beside a backend that marks all its steps, PyTorch's operators are accel's own work.
        spans = kernels if any(map(self._weights_of, kernels)) else spans
        return dict(zip(spans, modules_of([*map(self._weights_of, spans)]), strict=True))

    def _weights_of(self, span: Span) -> list[str]:
        if span.kind == "kernel":
            return span.event.kwinputs().get("weights", "").splitlines()
        name = self._weights.get(span.event.correlation_id())
        return [name] if name else []

    def _add_operator(self, span: Span, section: tuple[str, str], module: str) -> None:
        self.modules[span], nested = module, list(span.walk())
        overhead = sum(self._costs[each.kind] for each in nested[1:])
        seconds = (span.end - span.start) * _NANOSECOND - overhead
        facts = span.event.kwinputs() if span.kind == "kernel" else {}
        flops, arithmetic = facts.get("flops", 0), facts.get("arithmetic", "")
        if not flops:
            products = list(_products(span))
            flops = sum(count for _, count in products)
            arithmetic = operators.arithmetic_of(products[0][0].event) if products else ""
        row = Row(
            *section,
            operator=span.name,
            module=module,
            shapes=facts.get("shapes") or operators.shapes_of(span.event),
            schedule=facts.get("schedule", ""),
            arithmetic=arithmetic,
            calls=1,
            seconds=_launched(nested) if self._on_gpu else seconds,
            flops=flops,
            executed_flops=facts.get("executed_flops", flops),
        )
        self._add(row)

    def _add(self, row: Row) -> None:
        names = row.operator, row.module, row.shapes, row.schedule, row.arithmetic
        self._entries[row.component, row.phase, *names].append(row)


def merged(rows: Iterable[Row]) -> Row:
    """The rows' sums, under the names of the first."""
    rows = list(rows)
    return replace(
        rows[0],
        calls=sum(row.calls for row in rows),
        seconds=sum(row.seconds for row in rows),
        flops=sum(row.flops for row in rows),
        executed_flops=sum(row.executed_flops for row in rows),
    )


def _is_wrapper(span: Span) -> bool:
    """Whether an operator only wraps modules or kernels, which have rows of their own."""
    return any(child.kind in ("module", "kernel") for child in span.children)


def _products(span: Span) -> Iterator[tuple[Span, int]]:
    """The outermost operators whose FLOPs are known."""
    if flops := operators.flops_of(span.event):
        yield span, flops
    else:
        for child in span.children:
            yield from _products(child)


def _launched(spans: Iterable[Span]) -> float:
    return sum(event.duration_ns() for span in spans for event in span.launched) * _NANOSECOND
