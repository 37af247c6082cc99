"""An entry's folder, and the manifest that shows it to be whole."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

# A file of this name is left out of the manifest. Its reader verifies the parts that it maps.
MAPPED = "packed-weights.bin"
_MANIFEST, _PARTIAL = "manifest.json", ".partial"
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}({re.escape(_PARTIAL)})?")


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def read(folder: Path) -> dict:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def is_entry(folder: Path) -> bool:
    """The work folder may have had a `cache` already, and others name folders by hashes too."""
    if not (_ENTRY_NAME.fullmatch(folder.name) and folder.is_dir()):
        return False
    is_named = read(folder).get("key") == folder.name
    return is_named or folder.suffix == _PARTIAL or (folder / MAPPED).exists()


def is_intact(folder: Path) -> bool:
    manifest = read(folder)
    try:
        return manifest.get("key") == folder.name and manifest.get("files") == _hashes(folder)
    except OSError:
        return False


def write(folder: Path, make: Callable[[Path], None], description: str) -> None:
    partial = folder.with_suffix(_PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        make(partial)
        manifest = {"key": folder.name, "description": description, "files": _hashes(partial)}
        (partial / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _hashes(folder: Path) -> dict[str, str]:
    hashes = {}
    for path in files(folder):
        if path not in (folder / _MANIFEST, folder / MAPPED):
            with path.open("rb") as file:
                name = path.relative_to(folder).as_posix()
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes
