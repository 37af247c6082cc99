"""`export`: each component as a file that stands without the checkpoint."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.components import find_components
from accel.errors import AccelError
from accel.exporting import onnx, relax
from accel.store import Store
from accel.survey import survey

_FORMATS: dict[str, type[onnx.Writer | relax.Writer]] = {"onnx": onnx.Writer, "relax": relax.Writer}


def export(
    model: Any,
    path: str | os.PathLike[str],
    format: str = "onnx",
    *,
    example: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    components: str | Iterable[str] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Path]:
    """Write each component into the folder `path`, and map its name to its file.

    `format` is "onnx" or "relax". The other arguments are as for `compile`. An earlier export's
    files of the same names are replaced, but only once all of the new ones are written.
    """
    find_components(model)
    if not isinstance(format, str) or format not in _FORMATS:
        raise AccelError(f"Unknown format {format!r}. Choose one of: {', '.join(_FORMATS)}.")
    if not isinstance(path, str | os.PathLike):
        raise AccelError(f"path must be the folder to export into, not {path!r}.")
    folder, store = Path(path).expanduser(), Store(work_dir)
    writer = _FORMATS[format](folder, store)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".accel-", dir=folder) as aside:
            names = writer.write(survey(model, example, components, store), Path(aside))
            for file in sorted(Path(aside).iterdir(), key=lambda file: file.name == relax.INDEX):
                file.replace(folder / file.name)
    except OSError as error:
        raise AccelError(
            f"Cannot export into {folder}: {error.strerror or error}. Choose a folder that you "
            "can write to, with room for the weights."
        ) from error
    return {component: folder / name for component, name in names.items()}
