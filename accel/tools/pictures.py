"""Saving a picture with a mark that says that accel drew it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from accel.errors import AccelError
from accel.tools import files

_MARK = "accel"


def write(picture: Image.Image, file: Path, settings: Mapping[str, object]) -> None:
    """Write a new file, such as `files.replacing` gives. A PNG holds the settings as JSON."""
    text, exif = PngInfo(), Image.Exif()
    text.add_text(_MARK, json.dumps(settings))
    exif[ExifTags.Base.Software] = _MARK  # An editor puts its own name here.
    picture.save(file, pnginfo=text, exif=exif)


def is_ours(file: Path) -> bool:
    with Image.open(file) as picture:
        software = picture.getexif().get(ExifTags.Base.Software)
        return software == _MARK if software else _MARK in picture.info


def require_writable(file: Path, is_ours: files.Recogniser, overwrite: bool) -> None:
    if Image.registered_extensions().get(file.suffix.lower()) not in Image.SAVE:
        raise AccelError(f"Cannot save a picture as {file}. End the name in .png, .jpg or .webp.")
    files.require_writable(file, is_ours, overwrite)
