"""Writing to a path that the user has named, at no risk to a file that accel did not write.

Each kind of output has a `Recogniser`, which tells accel's own files of that kind by what they
hold. Only those are replaced, unless the user says to overwrite.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from accel.errors import AccelError

Recogniser = Callable[[Path], bool]
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def write(
    path: str | os.PathLike[str], chunks: Iterable[bytes], is_ours: Recogniser, overwrite: bool
) -> Path:
    with replacing(path, is_ours, overwrite) as partial, partial.open("wb") as out:
        out.writelines(chunks)
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], is_ours: Recogniser, overwrite: bool) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` in one step if all goes well."""
    with _prepared(path, is_ours, overwrite) as (file, partial):
        yield partial
        if _is_stream(file):
            with partial.open("rb") as source, file.open("ab") as out:
                shutil.copyfileobj(source, out)
            return
        if file.exists():
            with contextlib.suppress(OSError, AttributeError):  # Only root can, and not on Windows.
                os.chown(partial, file.stat().st_uid, file.stat().st_gid)
            shutil.copymode(file, partial)
        partial.replace(os.path.realpath(file))


def require_writable(path: str | os.PathLike[str], is_ours: Recogniser, overwrite: bool) -> None:
    """Find out before the work, and without changing the file."""
    with _prepared(path, is_ours, overwrite):
        pass


def recognises(is_ours: Recogniser, file: Path) -> bool:
    try:
        return file.is_file() and is_ours(file)
    except Exception:  # Each parser has errors of its own for a file of another kind.
        return False


def none_is_ours(file: Path) -> bool:
    """For results that cannot be made again, and so never replace each other."""
    return False


def head(file: Path) -> bytes:
    """Enough to rule out a checkpoint of many gigabytes without reading it."""
    with file.open("rb") as source:
        return source.read(4096)


def sha256(file: Path) -> str:
    with file.open("rb") as source:
        return hashlib.file_digest(source, "sha256").hexdigest()


def staging(folder: str | Path | None) -> tempfile.TemporaryDirectory[str]:
    """A place for unfinished files, from which they can be renamed into `folder`."""
    return tempfile.TemporaryDirectory(prefix=".accel-", dir=folder)


@contextlib.contextmanager
def _prepared(
    path: str | os.PathLike[str], is_ours: Recogniser, overwrite: bool
) -> Iterator[tuple[Path, Path]]:
    file = Path(os.path.expanduser(path))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        folder = None
        if not _is_stream(file):
            _require_replaceable(file, is_ours, overwrite)
            folder = os.path.dirname(os.path.realpath(file))  # A link stays a link.
        with staging(folder) as unfinished:
            yield file, Path(unfinished, file.name)
    except OSError as error:
        cause = error.strerror or error
        raise AccelError(f"Cannot write {file}: {cause}. Choose another path.") from error


def _require_replaceable(file: Path, is_ours: Recogniser, overwrite: bool) -> None:
    try:
        os.close(os.open(file, os.O_WRONLY))  # A rename would take no notice of its permissions.
    except FileNotFoundError:
        return
    # An empty file, as `mktemp` makes, has nothing to lose.
    if not (overwrite or file.stat().st_size == 0 or recognises(is_ours, file)):
        raise AccelError(
            f"{file} exists, and is not an earlier output that accel may replace. Move it, choose "
            "another path, or pass overwrite=True (--overwrite on the command line)."
        )


def _is_stream(file: Path) -> bool:
    """Such as /dev/stdout, which cannot be replaced even when the shell sends it to a file."""
    return file.is_char_device() or file.is_fifo() or str(file).startswith(_DESCRIPTORS)
