"""A build's pieces: taken from the store or compiled into it, and then loaded."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from accel.protocol import Context

from ..shared.prepared import conform
from .pieces import Piece

_libraries: dict[str, ctypes.CDLL] = {}


class _MissingError(Exception):
    pass


def collect(
    pieces: Mapping[str, Piece],
    device: torch.device,
    settings: Mapping[str, Any],
    key: object,
    context: Context,
    folder: Path,
) -> None:
    """Put each piece's files into the build's folder."""

    def take(name: str, make: Callable[[Path], None]) -> None:
        entry = context.cached("kernels", [key, name], make)
        for path in entry.iterdir():
            if path.name != "manifest.json":
                shutil.copyfile(path, folder / path.name)

    def absent(entry: Path) -> None:
        raise _MissingError

    missing = dict(pieces)
    for name in pieces:
        with contextlib.suppress(_MissingError, FileNotFoundError):  # It may have just been pruned.
            take(name, absent)
            del missing[name]
    if missing:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, files in _compile(
                missing, device, settings, key, context, Path(scratch)
            ).items():
                take(name, functools.partial(_copy_into, files))


def _copy_into(files: Sequence[Path], entry: Path) -> None:
    for file in files:
        shutil.copyfile(file, entry / file.name)


def _compile(
    pieces: Mapping[str, Piece],
    device: torch.device,
    settings: Mapping[str, Any],
    key: object,
    context: Context,
    scratch: Path,
) -> dict[str, list[Path]]:
    from . import generate, native

    files, sources = {}, {}
    for name in context.progress(list(pieces), "generating kernels"):
        with generate.scoped(settings, scratch / "cache"):
            code, constants = generate.generate(pieces[name], device)
        python, sources[name] = native.separate(code)
        files[name] = [scratch / f"{name}{suffix}" for suffix in (".py", ".safetensors", ".json")]
        files[name][0].write_text(python, encoding="utf-8")
        files[name][1].write_bytes(safetensors.torch.save(constants))
    libraries = {}
    if kernels := {symbol: text for each in sources.values() for symbol, text in each.items()}:
        with generate.scoped(settings, scratch / "cache"):
            toolchain = native.Toolchain()
        libraries = toolchain.compile(kernels, context, key, scratch)
    for name, piece in pieces.items():
        facts = {
            "strides": [strides for _, strides, _ in piece.inputs],
            "libraries": {symbol: libraries[symbol].name for symbol in sources[name]},
        }
        files[name][2].write_text(json.dumps(facts), encoding="utf-8")
        files[name] += {libraries[symbol] for symbol in sources[name]}
    return files


def load(folder: Path, device: torch.device) -> dict[str, Callable[..., Any]]:
    return {path.stem: _piece(path, device) for path in folder.glob("piece_*.py")}


def _piece(path: Path, device: torch.device) -> Callable[..., Any]:
    facts = json.loads(path.with_suffix(".json").read_bytes())
    layouts = [tuple(strides) for strides in facts["strides"]]

    def native(symbol: str, types: Sequence[str]) -> Callable[..., None]:
        kernel = _library(path.with_name(facts["libraries"][symbol]))[symbol]
        kernel.argtypes, kernel.restype = [ctypes.c_void_p] * len(types), None
        return lambda *tensors: kernel(*map(torch.Tensor.data_ptr, tensors))

    scope: dict[str, Any] = {"native": native}
    exec(compile(path.read_bytes(), path.name, "exec"), scope)
    constants = safetensors.torch.load(path.with_suffix(".safetensors").read_bytes())
    scope |= {name: tensor.to(device) for name, tensor in constants.items()}
    call = scope["call"]

    def run(*inputs: torch.Tensor) -> Any:
        pairs = zip(inputs, layouts, strict=True)
        return call([x if x.stride() == strides else conform(x, strides) for x, strides in pairs])

    return run


def _library(path: Path) -> ctypes.CDLL:
    """Loads a copy, since damage to a mapped file would crash the process. Names are hashes."""
    if path.name not in _libraries:
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as private:
            _libraries[path.name] = ctypes.CDLL(shutil.copy(path, private))
    return _libraries[path.name]
