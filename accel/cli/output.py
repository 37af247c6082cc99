"""Where the results go. Their names come from --out and a counter, never from a prompt."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from accel.cli import media
from accel.errors import AccelError
from accel.tools import files

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Kind:
    plural: str
    suffixes: tuple[str, ...]  # The first is that of numbered files.
    listed: str


PICTURES = Kind("pictures", (".png", ".jpg", ".jpeg", ".webp"), ".png, .jpg or .webp")
TEXTS = Kind("texts", (".txt",), ".txt")
CLIPS = Kind("clips", (".mp4", ".gif"), ".mp4 or .gif")
SOUNDS = Kind("sounds", (".wav",), ".wav")


def kind_named_by(path: Path) -> Kind:
    """What a pipeline is taken to make until it has been loaded."""
    return next((x for x in (CLIPS, SOUNDS) if path.suffix.lower() in x.suffixes), PICTURES)


class Output:
    """A file, or a folder of numbered ones. Creating it proves that it can be written."""

    def __init__(self, path: Path, count: int, overwrite: bool, kind: Kind = PICTURES) -> None:
        path = path.expanduser()
        self._file = path if path.suffix.lower() in kind.suffixes and not path.is_dir() else None
        self._folder = path.parent if self._file else path
        self._overwrite = overwrite
        self.suffix = path.suffix.lower() if self._file else kind.suffixes[0]
        if not self._file and path.suffix[1:].isalpha() and not path.is_dir():
            raise AccelError(
                f"Cannot save {kind.plural} as {path.suffix}. End --out in {kind.listed}, "
                "or create it first if it is meant to be a folder."
            )
        if self._file and count > 1:
            raise AccelError(
                f"{path} is one file, but there are {count} {kind.plural}. Give a folder."
            )
        # The same command gives another picture each time, so not even our own is replaced.
        if self._file and os.path.exists(path) and not overwrite:
            raise AccelError(f"{path} exists. Choose another --out, or add --overwrite.")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            files.staging(self._folder).cleanup()  # Permission bits alone do not tell.
        except OSError as error:
            raise AccelError(
                f"Cannot write to {path}: {error.strerror}. Give --out a folder that you can "
                f"write to, or a file in one that ends in {kind.listed}."
            ) from error
        media.require_writer(self.suffix)
        if self._file:
            files.require_writable(self._file, files.none_is_ours, overwrite)

    def save(self, picture: Image, settings: Mapping[str, object]) -> Path:
        """Save the picture, with its settings inside it if it is a PNG, and return its path."""
        from accel.tools import pictures

        return self.write(lambda path: pictures.write(picture, path, settings))

    def save_text(self, text: str) -> Path:
        return self.write(lambda path: path.write_text(text, encoding="utf-8"))

    def write(self, write: Callable[[Path], object]) -> Path:
        # Writing before claiming means that a full disk or Ctrl-C leaves no empty file behind.
        with files.staging(self._folder) as staging:
            whole = Path(staging, self._file.name if self._file else f"whole{self.suffix}")
            write(whole)
            path = self._claim_path()
            with files.replacing(path, files.none_is_ours, self._overwrite) as place:
                shutil.move(whole, place)
        return path

    def _claim_path(self) -> Path:
        """Create the file exclusively, since another run may be writing to the same folder."""
        if self._file and self._overwrite:
            return self._file
        path = self._file or self._next_number()
        while True:
            try:
                Path(os.path.realpath(path)).touch(exist_ok=False)
            except FileExistsError:
                path = self._next_number()
            else:
                return path

    def _next_number(self) -> Path:
        numbered = re.compile(rf"(\d+){re.escape(self.suffix)}")
        taken = (numbered.fullmatch(p.name.lower()) for p in self._folder.iterdir())
        last = max((int(match[1]) for match in taken if match), default=0)
        return self._folder / f"{last + 1:04}{self.suffix}"
