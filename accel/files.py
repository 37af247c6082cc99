"""Writing results to a file that the user has named."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from accel.errors import AccelError


def write(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> Path:
    """Replace the file in one step, so that a full disk or Ctrl-C spares what it held."""
    with _prepared(path) as file:
        if _is_stream(file):
            _write(file, chunks)
            return file
        target = file.resolve()  # A link stays a link.
        with _aside(target) as folder:
            partial = Path(folder, target.name)
            _write(partial, chunks)
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
    return file


def require_writable(path: str | os.PathLike[str]) -> None:
    """Find out before the work, and without changing the file."""
    with _prepared(path) as file:
        if not _is_stream(file):
            _aside(file.resolve()).cleanup()


@contextlib.contextmanager
def _prepared(path: str | os.PathLike[str]) -> Iterator[Path]:
    file = Path(os.path.expanduser(path))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() and not _is_stream(file):
            file.open("ab").close()  # A rename would take no notice of its permissions.
        yield file
    except OSError as error:
        raise AccelError(f"Cannot write {file}: {error.strerror}. Choose another.") from error


def _is_stream(file: Path) -> bool:
    """Such as /dev/stdout, which cannot be replaced."""
    return file.is_char_device() or file.is_fifo()


def _aside(file: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".accel-", dir=file.parent)


def _write(file: Path, chunks: Iterable[bytes]) -> None:
    with file.open("wb") as out:
        out.writelines(chunks)
