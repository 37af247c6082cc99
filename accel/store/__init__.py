"""The work folder: immutable entries, each made under a lock and verified before use.

An entry is the folder `<kind>/<hash of its key>`, with a manifest of its files' hashes. A folder
that cannot be written still serves, and what it lacks goes to a temporary one.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from accel.errors import AccelError
from accel.store import manifest

WEIGHTS = "weights"
_CACHE, _VALUE = "cache", "value.json"
_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# For each read-only cache, this process's temporary one and the entries that it has discarded.
_spares: dict[Path, Path] = {}
_discarded: set[Path] = set()
_sparing = threading.Lock()
# Packed weights have a limit of their own, so that they never push out builds.
MOST_GIB, MOST_WEIGHTS_GIB = 4, 12
_pruned: set[Path] = set()


def default_work_dir() -> Path:
    chosen = os.environ.get("ACCEL_WORK_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("accel")


def digest(key: object) -> str:
    """Name a JSON-able value."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size: int
    last_used: float
    description: str


class Store:
    def __init__(self, work_dir: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(work_dir, str | os.PathLike | None) or work_dir == "":
            raise AccelError(f"work_dir must be the path of a folder, not {work_dir!r}.")
        self.work_dir = Path(work_dir or default_work_dir()).expanduser().absolute()
        self.tuning_dir = self.work_dir / "tuning"
        self.cache_dir = self.work_dir / _CACHE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other.work_dir == self.work_dir

    def require_usable(self) -> None:
        _most_bytes()
        most_weight_bytes()
        try:
            self._create()
            if not self.is_read_only:
                tempfile.TemporaryFile(dir=self.cache_dir).close()
        except OSError as error:
            raise AccelError(self.cannot_write(error)) from error
        if not os.access(self.cache_dir, os.R_OK | os.X_OK):
            raise AccelError(
                f"Cannot read {self.cache_dir}, which another user has made. As that user, run "
                "`chmod -R a+rX` on the work folder."
            )

    @functools.cached_property
    def is_read_only(self) -> bool:
        try:
            tempfile.TemporaryFile(dir=self.cache_dir).close()
        except OSError as error:
            return error.errno in _READ_ONLY and os.path.isdir(self.cache_dir)
        return False

    def cannot_write(self, error: OSError) -> str:
        cause = error.strerror or error
        if self.is_read_only:
            return (
                f"The work folder {self.work_dir} is read-only and lacks a build, and no temporary "
                f"folder can take it: {cause}. Set TMPDIR to one that has room."
            )
        remedy = "Make room with `accel cache prune`, or c" if error.errno in _FULL else "C"
        return (
            f"Cannot write to the work folder {self.work_dir}: {cause}. {remedy}hoose another with "
            "work_dir or ACCEL_WORK_DIR."
        )

    @contextlib.contextmanager
    def open(
        self, kind: str, key: object, make: Callable[[Path], None], description: str = ""
    ) -> Iterator[Path]:
        """Hold an entry, which `make` writes first if it is missing or damaged."""
        self._create()
        if self.is_read_only and (shipped := self._shipped(kind, key)):
            yield shipped
            return
        folder = self._writable(kind, key)
        with _lock(folder):
            if not manifest.is_intact(folder):
                if kind == "builds":
                    self._prune_once()
                manifest.write(folder, make, description)
            _note_use(folder)
            yield folder

    def find(self, kind: str, key: object) -> Path | None:
        found = self._shipped(kind, key)
        if found and not self.is_read_only:
            _note_use(found)
        if not found and (spare := _spares.get(self.cache_dir)):
            return folder if manifest.is_intact(folder := spare / kind / digest(key)) else None
        return found

    def remember(
        self,
        kind: str,
        key: object,
        make: Callable[[], Any],
        description: str,
        is_stale: Callable[[Any], bool] = lambda value: False,
    ) -> Any:
        """An entry that is one JSON-able value. The first to be stored stays until it is stale."""

        def write(folder: Path) -> None:
            (folder / _VALUE).write_text(json.dumps(make()), encoding="utf-8")

        with self.open(kind, [_VALUE, key], write, description) as folder:
            if not is_stale(value := json.loads((folder / _VALUE).read_bytes())):
                return value
            if not self.is_read_only:
                manifest.write(folder, write, description)
                return json.loads((folder / _VALUE).read_bytes())
        self.discard(kind, [_VALUE, key])
        return self.remember(kind, key, make, description)

    def recall(self, kind: str, key: object) -> Any:
        """What `remember` stored, or None."""
        if folder := self.find(kind, [_VALUE, key]):
            with contextlib.suppress(OSError):  # It may have just been pruned.
                return json.loads((folder / _VALUE).read_bytes())
        return None

    def discard(self, kind: str, key: object) -> None:
        self._create()
        if self.is_read_only:
            _discarded.add(self._folder(kind, key))
        with _lock(folder := self._writable(kind, key)):
            shutil.rmtree(folder, ignore_errors=True)

    def folders(self, kind: str) -> list[Path]:
        """The entries of one kind that are whole."""
        return sorted(filter(manifest.is_intact, self.cache_dir.glob(f"{kind}/*/")))

    def entries(self, kind: str = "*") -> list[Entry]:
        """List the entries, least recently used first, with what killed builds left behind."""
        entries = []
        for folder in self.cache_dir.glob(f"{kind}/*"):
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                if manifest.is_entry(folder):
                    size = sum(path.stat().st_size for path in manifest.files(folder))
                    description = manifest.read(folder).get("description", "unfinished")
                    used = folder.stat().st_mtime
                    entries.append(Entry(folder.parent.name, folder, size, used, description))
        return sorted(entries, key=lambda entry: entry.last_used)

    def prune(self, max_bytes: int, among: Sequence[Entry] | None = None) -> list[Entry]:
        """Remove entries that are not in use until the rest fit: weights, then the oldest."""
        entries, removed = self.entries() if among is None else among, []
        total = sum(entry.size for entry in entries)
        for entry in sorted(entries, key=lambda entry: entry.kind != WEIGHTS):
            if total <= max_bytes and manifest.read(entry.path):
                continue
            try:
                with _lock(entry.path, timeout=0):
                    shutil.rmtree(entry.path)
            except (Timeout, FileNotFoundError):
                continue
            except OSError as error:
                raise AccelError(
                    f"Cannot remove {entry.path}: {error.strerror}. Prune as the folder's owner."
                ) from error
            total -= entry.size
            removed.append(entry)
        return removed

    def _folder(self, kind: str, key: object) -> Path:
        return self.cache_dir / kind / digest(key)

    def _prune_once(self) -> None:
        """Before a process's first build, since listing the entries is slow."""
        if not (self.is_read_only or self.cache_dir in _pruned):
            _pruned.add(self.cache_dir)
            limit = _most_bytes()
            with contextlib.suppress(AccelError, OSError):  # Another user's entries stay.
                self.prune(limit, [each for each in self.entries() if each.kind != WEIGHTS])
                self.prune(most_weight_bytes(), self.entries(WEIGHTS))

    def _shipped(self, kind: str, key: object) -> Path | None:
        folder = self._folder(kind, key)
        return folder if folder not in _discarded and manifest.is_intact(folder) else None

    def _writable(self, kind: str, key: object) -> Path:
        parent = (_spare(self.cache_dir) if self.is_read_only else self.cache_dir) / kind
        parent.mkdir(exist_ok=True)
        return parent / digest(key)

    def _create(self) -> None:
        # Private, because whoever can write here chooses the machine code that we run.
        for folder in (self.work_dir, self.cache_dir):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name == "posix" and self.cache_dir.stat().st_mode & stat.S_IWOTH:
            raise AccelError(
                f"Anyone can write to {self.cache_dir}, so its builds cannot be trusted. Delete "
                "it, or run `chmod o-w` on it if you trust what is there."
            )


def most_weight_bytes() -> int:
    return _most_bytes("ACCEL_WEIGHTS_GIB", MOST_WEIGHTS_GIB)


def _most_bytes(variable: str = "ACCEL_CACHE_GIB", default: int = MOST_GIB) -> int:
    text = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise AccelError(f"{variable} must be a number of GiB, such as 10, not {text!r}.")
    return int(float(text) * 2**30)


def _spare(cache: Path) -> Path:
    def remove(folder: Path, maker: int) -> None:
        if os.getpid() == maker:  # A forked child leaves it to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    with _sparing:
        if cache not in _spares or not _spares[cache].is_dir():
            _spares[cache] = Path(tempfile.mkdtemp(prefix="accel-"))
            atexit.register(remove, _spares[cache], os.getpid())
        return _spares[cache]


def _lock(folder: Path, timeout: float = -1) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=timeout)


def _note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)
