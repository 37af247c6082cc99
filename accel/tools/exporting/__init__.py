"""`export`: each component as a file that needs no checkpoint."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.model.components import find_components
from accel.store import Store
from accel.tools import files
from accel.tools.exporting import onnx, relax
from accel.tools.exporting.relax_files import INDEX
from accel.tools.survey import survey

Writer = onnx.Writer | relax.Writer
_FORMATS: dict[str, type[Writer]] = {"onnx": onnx.Writer, "relax": relax.Writer}


def export(
    model: Any,
    path: str | os.PathLike[str],
    format: str = "onnx",
    *,
    example: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    components: str | Iterable[str] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write each component into the folder `path`, and map its name to its file.

    `format` is "onnx" or "relax". The other arguments are as for `compile`. An earlier export's
    files of the same names are replaced, but only once all of the new ones are written. Any other
    file in the way is an error, unless `overwrite` is set.
    """
    modules = find_components(model)
    if not isinstance(format, str) or format not in _FORMATS:
        raise AccelError(f"Unknown format {format!r}. Choose one of: {', '.join(_FORMATS)}.")
    if not isinstance(path, str | os.PathLike):
        raise AccelError(f"path must be the folder to export into, not {path!r}.")
    folder, store = Path(path).expanduser(), Store(work_dir)
    writer = _FORMATS[format](folder, modules, store)

    @functools.cache
    def require_writable(name: str) -> None:
        files.require_writable(folder / name, writer.is_ours, overwrite)

    def require_files(component: str, calls: int) -> None:
        for name in writer.file_names(component, calls):
            require_writable(name)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.staging(folder) as staging:
            calls = survey(model, example, components, store, lambda c: require_files(c.name, 1))
            exported = [context.name for context, _ in calls]
            for component in exported:
                require_files(component, exported.count(component))
            names = writer.write(calls, Path(staging))
            _move_in(list(Path(staging).iterdir()), folder, writer, names, overwrite)
    except OSError as error:
        raise AccelError(
            f"Cannot export into {folder}: {error.strerror or error}. Choose a folder that you "
            "can write to, with room for the weights."
        ) from error
    return {component: folder / name for component, name in names.items()}


def _move_in(
    written: list[Path], folder: Path, writer: Writer, components: Iterable[str], overwrite: bool
) -> None:
    # Delete the earlier export's leftovers now: the new index will not list their hashes.
    earlier = {name for component in components for name in writer.earlier_names(component)}
    unused = [folder / name for name in earlier - {file.name for file in written}]
    unused = [file for file in unused if files.recognises(writer.is_ours, file)]
    # All are checked before any is replaced. That happens in reverse, so the index goes last.
    with contextlib.ExitStack() as together:
        for file in sorted(written, key=lambda file: file.name != INDEX):
            place = files.replacing(folder / file.name, writer.is_ours, overwrite)
            shutil.move(file, together.enter_context(place))
    for file in unused:
        file.unlink()
