"""The Trace Event format, which Perfetto and chrome://tracing open.

PyTorch's own export cannot name a kernel's module, and does not escape the names that it writes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accel.tools import files
from accel.tools.profiling import operators
from accel.tools.profiling.spans import Span

_HOST, _GPU = 1, 2
_START = re.compile(rb'{"otherData": {"seconds": [^,]+, "profiled_seconds": .*"traceEvents": \[\n')


def as_json(root: Span, modules: Mapping[Span, str], about: Mapping[str, Any]) -> Iterator[bytes]:
    """In pieces, since the whole may take hundreds of megabytes."""
    yield f'{{"otherData": {json.dumps(about)}, "traceEvents": [\n'.encode()
    for number, event in enumerate(_events(root, modules)):
        yield ((",\n" if number else "") + json.dumps(event)).encode()
    yield b"\n]}\n"


def is_ours(file: Path) -> bool:
    return bool(_START.match(files.head(file)))


def _events(root: Span, modules: Mapping[Span, str]) -> Iterator[dict[str, Any]]:
    def event(name: str, kind: str, start: int, end: int, **more: Any) -> dict[str, Any]:
        times = {"ts": (start - root.start) / 1000, "dur": (end - start) / 1000}
        return {"name": name, "cat": kind, "ph": "X", **times, **more}

    for process, name in ((_HOST, "accel"), (_GPU, "GPU")):
        yield {"name": "process_name", "ph": "M", "pid": process, "args": {"name": name}}
    for span in root.walk():
        args = _arguments(span, modules.get(span))
        yield event(span.name, span.kind, span.start, span.end, pid=_HOST, tid=_HOST, args=args)
        for each in span.launched:
            track = {"pid": _GPU, "tid": each.device_resource_id()}
            args = {"operator": span.name, **args}
            yield event(each.name(), "gpu", each.start_ns(), each.end_ns(), **track, args=args)


def _arguments(span: Span, module: str | None) -> dict[str, Any]:
    if span.place:
        return {"component": span.place.component}
    if span.kind == "kernel":
        facts = {key: value for key, value in span.event.kwinputs().items() if key != "kernel"}
    else:
        facts = {"shapes": operators.shapes_of(span.event), "flops": operators.flops_of(span.event)}
    return {key: value for key, value in (facts | {"module": module}).items() if value}
