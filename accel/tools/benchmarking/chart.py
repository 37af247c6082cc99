"""A benchmark's times as bars: a panel for the whole call, and one for each of its parts."""

from __future__ import annotations

import importlib.util
import io
import re
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from accel.errors import AccelError
from accel.support.table import one_line
from accel.support.timing import format_seconds
from accel.tools import files
from accel.tools.benchmarking import tables
from accel.tools.benchmarking.schema import Results

FORMATS = ("png", "svg", "pdf")
_BASELINE_COLOUR = "#9aa0a6"
_LABEL_MARGIN = 1.75
# `is_ours` knows saved charts by these two and by the baseline's colour.
_DPI, _CAPTION = 110, "Median and interquartile range; shorter is faster"
_FEWEST_BAR_PIXELS = 100
_SVG_START = b'<?xml version="1.0" encoding="utf-8" standalone="no"?>\n<!DOCTYPE svg'


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise AccelError("The chart needs matplotlib. Install it with `pip install matplotlib`.")


def draw(results: Results, format: str) -> bytes:
    require_matplotlib()
    # pyplot would keep the figure, and choose a window system.
    from matplotlib.figure import Figure

    several = len(results.cases) > 1
    cases = list(results.cases)
    places = [n + 1.4 * several * cases.index(row.case) for n, row in enumerate(results.rows)]
    names = [tables.END_TO_END, *tables.part_names(results)]
    size = 2.2 + max(4.5, 3.2 * len(names)), 1.5 + 0.34 * (max(places, default=0) + 1 + several)
    figure = Figure(size, dpi=_DPI, layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        _panel(panel, name, results, places)

    first = panels[0]
    first.set_yticks(places, [one_line(row.contender) for row in results.rows], parse_math=False)
    first.set_ylim(max(places, default=0) + 0.6, -0.6 - several)
    for case in cases if several else []:
        top = min(at for at, row in zip(places, results.rows, strict=True) if row.case == case)
        label = f" {one_line(tables.shortened(case))}"
        first.text(0, top - 0.65, label, weight="bold", size=9, parse_math=False, in_layout=False)
    first.set_zorder(1)  # A long label reaches over the next panel.
    figure.suptitle(one_line(tables.title(results)), size=11, parse_math=False)
    figure.supxlabel(_CAPTION, size=9)
    content = io.BytesIO()
    with warnings.catch_warnings():  # A prompt may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(content, format=format, bbox_inches="tight", metadata={"Title": _CAPTION})
    return content.getvalue()


def is_ours(file: Path) -> bool:
    """Whether `draw` made it: it comes straight from matplotlib, and has our caption."""
    head = files.head(file)
    if head.startswith(_SVG_START):
        return b"Matplotlib" in head and _CAPTION.encode() in file.read_bytes()
    if head.startswith(b"%PDF"):
        content = file.read_bytes()
        if b"/Producer (Matplotlib" not in content or b"/Count 1 " not in content:
            return False
        page = zlib.decompressobj().decompress(content.partition(b"stream\n")[2])
        letters = b"".join(re.findall(rb"\((.*?)\)", page))
        return _CAPTION.encode() in content + letters
    with Image.open(file) as picture:
        if not picture.info.get("Software", "").startswith("Matplotlib"):
            return False
        if "Title" in picture.info:
            return picture.info["Title"] == _CAPTION
        # With no title, the caption is only pixels.
        bar = (np.asarray(picture.convert("RGB")) == ImageColor.getrgb(_BASELINE_COLOUR)).all(-1)
        return round(picture.info["dpi"][0]) == _DPI and bool(bar.sum() > _FEWEST_BAR_PIXELS)


def _panel(panel: Any, name: str, results: Results, places: list[float]) -> None:
    is_whole, contenders = name == tables.END_TO_END, list(results.contenders)
    measured = [row if is_whole else row.parts.get(name) for row in results.rows]
    longest = max((each.time.median for each in measured if each and each.time), default=1.0)
    scale, unit = (1, "seconds") if longest >= 1 else (1e3, "milliseconds")
    reach = longest * scale
    for place, row, each in zip(places, results.rows, measured, strict=True):
        end, label = 0.0, str(row.status) if is_whole else ""
        if each and each.time:
            number = contenders.index(row.contender)
            colour = f"C{(number - 1) % 7}" if number else _BASELINE_COLOUR
            hatch = "///" if each.eager_calls else None
            start, end = np.quantile(each.time.samples, [0.25, 0.75]) * scale
            panel.barh(place, each.time.median * scale, 0.7, color=colour, hatch=hatch)
            panel.plot([start, end], [place, place], color="black", linewidth=1.2)
            speedup = f", {each.speedup:.2f}x" if number and each.speedup else ""
            label = format_seconds(each.time.median) + speedup
            label += "\nfell back" if each.eager_calls else ""
            reach = max(reach, end)
        panel.annotate(label, (end, place), (4, 0), textcoords="offset points", va="center", size=9)
    panel.set_xlim(0, reach * _LABEL_MARGIN)
    panel.set_xlabel(unit, size=9)
    panel.set_title(one_line(name), size=10, parse_math=False)
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize=9, left=False)
