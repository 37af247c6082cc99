"""A build's pieces: taken from the store or compiled into it, and then loaded.

A piece's files are Inductor's Python module, its constants, a description, and the libraries that
hold its C++ kernels or an archive of its Triton ones.
"""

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

from accel.protocol import Context, KernelNote

from ..shared.prepared import conform
from . import gpu
from .pieces import Piece

_TRITON_ALIGNMENT = 16
_libraries: dict[str, ctypes.CDLL] = {}


class _MissingError(Exception):
    pass


class Kernels:
    def __init__(self, device: torch.device, config: Mapping[str, Any], key: object) -> None:
        self._device, self._config, self._key = device, config, key

    def collect(self, pieces: Mapping[str, Piece], context: Context, folder: Path) -> None:
        """Put each piece's files into the build's folder."""

        def take(name: str, make: Callable[[Path], None]) -> None:
            entry = context.cached("kernels", [self._key, name], make)
            _copy([*entry.glob("piece_*"), *entry.glob("*.so")], folder)
            (folder / f"{name}.json").stat()

        def absent(entry: Path) -> None:
            raise _MissingError

        missing = dict(pieces)
        for name in pieces:
            with contextlib.suppress(_MissingError, FileNotFoundError):  # Or just pruned.
                take(name, absent)
                del missing[name]
        if missing:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                for name, files in self._compile(missing, context, Path(scratch)).items():
                    take(name, functools.partial(_copy, files))

    def _compile(
        self, pieces: Mapping[str, Piece], context: Context, scratch: Path
    ) -> dict[str, list[Path]]:
        from . import generate, native

        sources, libraries, files = {}, {}, {}
        for name in context.progress(list(pieces), "generating kernels"):
            with generate.scoped(self._config, scratch / "cache"):
                code, constants = generate.generate(pieces[name], self._device)
            python, sources[name] = native.separate(code)
            (scratch / f"{name}.py").write_text(python, encoding="utf-8")
            (scratch / f"{name}.safetensors").write_bytes(safetensors.torch.save(constants))
        if kernels := {symbol: text for each in sources.values() for symbol, text in each.items()}:
            with generate.scoped(self._config, scratch / "cache"):
                toolchain = native.Toolchain()
            libraries = toolchain.compile(kernels, context, self._key, scratch)
        for name, piece in pieces.items():
            own = {symbol: libraries[symbol] for symbol in sources[name]}
            facts = {
                "inputs": [
                    (*form, str(dtype).removeprefix("torch.")) for *form, dtype in piece.inputs
                ],
                "libraries": {symbol: path.name for symbol, path in own.items()},
            }
            (scratch / f"{name}.json").write_text(json.dumps(facts), encoding="utf-8")
            if self._device.type != "cpu":
                self._warmed(scratch / f"{name}.py", scratch, save=True)
            files[name] = [*scratch.glob(f"{name}.*"), *set(own.values())]
        return files

    def load(self, folder: Path) -> dict[str, Callable[..., Any]]:
        paths = folder.glob("piece_*.py")
        if self._device.type == "cpu":
            return {path.stem: _Loaded(path, self._device) for path in paths}
        return {path.stem: self._warmed(path, folder.parent) for path in paths}

    def _warmed(self, path: Path, beside: Path, save: bool = False) -> _Loaded:
        """Triton compiles and tunes a kernel on its first call, unless its cache has the result."""
        from . import generate

        archive = path.with_suffix(".zip")
        with gpu.unpacked(archive, beside) as cache, generate.scoped(self._config, cache):
            piece = _Loaded(path, self._device)
            piece(*piece.zeros())
            if save:
                gpu.pack(cache, archive)
        return piece


def _copy(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        shutil.copyfile(file, folder / file.name)


class _Loaded:
    def __init__(self, path: Path, device: torch.device) -> None:
        facts = json.loads(path.with_suffix(".json").read_bytes())
        self._device, self._inputs = device, facts["inputs"]
        self._layouts = [tuple(strides) for _, strides, _ in self._inputs]
        libraries = {
            symbol: _library(path.with_name(name)) for symbol, name in facts["libraries"].items()
        }
        scope: dict[str, Any] = {"native": functools.partial(_kernel, libraries)}
        exec(compile(path.read_bytes(), path.name, "exec"), scope)
        constants = safetensors.torch.load(path.with_suffix(".safetensors").read_bytes())
        scope |= {name: tensor.to(device) for name, tensor in constants.items()}
        self._call, self._on_gpu = scope["call"], device.type != "cpu"

    def __call__(self, *inputs: torch.Tensor) -> Any:
        pairs = zip(inputs, self._layouts, strict=True)
        tensors = [x if x.stride() == strides else conform(x, strides) for x, strides in pairs]
        if self._on_gpu:
            tensors = [x.clone() if x.data_ptr() % _TRITON_ALIGNMENT else x for x in tensors]
        return self._call(tensors)

    def zeros(self) -> list[torch.Tensor]:
        return [
            torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
            for shape, _, dtype in self._inputs
        ]


def _kernel(
    libraries: Mapping[str, ctypes.CDLL], symbol: str, name: str, arity: int
) -> Callable[..., None]:
    function = libraries[symbol][symbol]
    function.argtypes, function.restype = [ctypes.c_void_p] * arity, None

    def launch(*tensors: torch.Tensor) -> None:
        if torch.autograd._profiler_enabled():
            shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in tensors)
            with KernelNote(name, shapes).mark():
                return function(*map(torch.Tensor.data_ptr, tensors))
        return function(*map(torch.Tensor.data_ptr, tensors))

    return launch


def _library(path: Path) -> ctypes.CDLL:
    """Loads a copy, since damage to a mapped file would crash the process. Names are hashes."""
    if path.name not in _libraries:
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as private:
            _libraries[path.name] = ctypes.CDLL(shutil.copy(path, private))
    return _libraries[path.name]
