"""The compared times as bars, a panel for each workload. The README shows this chart."""

from __future__ import annotations

from pathlib import Path

import matplotlib
import matplotlib.figure

from accel.support.timing import format_seconds
from benchmarks.figures import Figure

_NAMES = {"accel": "accel", "openvino": "OpenVINO", "inductor": "Inductor", "eager": "eager"}
_OURS, _PEERS = "#1a73e8", "#9aa0a6"
_ROOM_FOR_LABELS = 1.45


def save(times: list[Figure], title: str, path: Path) -> None:
    seconds = {(time.row, time.column): float(time.value) for time in times}
    workloads = list(dict.fromkeys(time.column for time in times))
    rows = [row for row in _NAMES if any(time.row == row for time in times)]
    figure = matplotlib.figure.Figure((1.2 + 1.8 * len(workloads), 2.1), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for workload, panel in zip(workloads, panels, strict=True):
        values = [seconds.get((row, workload), 0.0) for row in rows]
        colours = [_OURS if row == "accel" else _PEERS for row in rows]
        bars = panel.barh([_NAMES[row] for row in rows], values, color=colours)
        panel.bar_label(bars, [format_seconds(value or None) for value in values], padding=3)
        panel.set(xlim=(0, max(values, default=0) * _ROOM_FOR_LABELS or 1), xticks=[])
        panel.set_title(workload, size=10, loc="left")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"{title}. Shorter is faster.", size=9, wrap=True)
    # Text stays text, and the same times give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "accel"}):
        figure.savefig(path, metadata={"Date": None})
