"""What `accel.benchmark` returns: results that can be printed, saved and loaded."""

from __future__ import annotations

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pydantic

from accel.errors import AccelError
from accel.support.table import HTML_START
from accel.tools import files
from accel.tools.benchmarking import chart, tables
from accel.tools.benchmarking.schema import FORMAT, VERSION, Results

if TYPE_CHECKING:
    from PIL.Image import Image

_PAGE_START = '<!DOCTYPE html><meta charset="utf-8">'


# JSON has no number for the PSNR of equal pictures.
@pydantic.with_config(pydantic.ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True, repr=False)
class Benchmark(Results):
    """Prints as a table, in notebooks too."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, tables.for_reading(self)))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in tables.for_reading(self))

    def chart(self) -> Image:
        """Draw the times as bars."""
        import PIL.Image

        return PIL.Image.open(io.BytesIO(chart.draw(self, "png")))

    def save(
        self, path: str | os.PathLike[str], format: str | None = None, *, overwrite: bool = False
    ) -> Path:
        """Write json, csv or html, or the chart as png, svg or pdf. The default is the suffix.

        Earlier results are replaced. Any other file is an error, unless `overwrite` is set.
        """
        content = self._as(format or Path(path).suffix[1:].lower())
        return files.write(path, [content], is_saved_results, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Benchmark:
        """Read the JSON that `save` or `accel bench` wrote, in this release or an earlier one."""
        remedy = "Give the JSON file that `accel bench --json` or `save` wrote."
        try:
            document = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise AccelError(f"Cannot read {path}: {cause}. {remedy}") from error
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise AccelError(f"{path} is not a benchmark's results. {remedy}")
        if document.get("version") != VERSION:
            raise AccelError(
                f"{path} is in version {document.get('version')} of the format, and this accel "
                f"reads version {VERSION}. Upgrade accel."
            )
        try:
            return pydantic.TypeAdapter(cls).validate_python(document)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise AccelError(f"{path} is damaged at {place}: {first['msg']}. {remedy}") from error

    def _as(self, format: str) -> bytes:
        if format == "json":
            fields = json.loads(pydantic.TypeAdapter(Benchmark).dump_json(self))
            document = {"format": FORMAT, "version": VERSION, **fields}
            return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"
        if format == "csv":
            return tables.as_csv(self).encode()
        if format == "html":
            return f"{_PAGE_START}{self._repr_html_()}\n".encode()
        if format in chart.FORMATS:
            return chart.draw(self, format)
        known = ", ".join(["json", "csv", "html", *chart.FORMATS])
        raise AccelError(f"Cannot save results as {format!r}. End the name in one of: {known}.")


def is_saved_results(file: Path) -> bool:
    """Whether `Benchmark.save` wrote it, in any format."""
    head = files.head(file)
    if head.startswith(b"{"):
        return FORMAT.encode() in head and bool(Benchmark.load(file))
    if head.startswith(f"{_PAGE_START}{HTML_START}".encode()):
        return b">contender</th>" in head and file.read_bytes().endswith(b"</div>\n")
    return tables.is_csv(file) or chart.is_ours(file)
