"""Makes the builds that a bundle's cases and tests will ask for, on a machine with no GPU."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from accel_backends.eager import EagerExecutable
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cuda.compiler import RESOURCES
from accel_backends.tvm.cuda.kernels.gemm import Tile
from accel_backends.tvm.cuda.runtime.image import SUFFIX
from accel_backends.tvm.runtime.layout import dense_strides
from accel_backends.tvm.runtime.plan import PLAN, Buffer, Plan, Step, View
from transformers.initialization import no_init_weights

import accel
from accel.protocol import Context, Settings
from scripts.gpu_bundle.cases import CASES
from scripts.gpu_bundle.parts import CONTRACT
from scripts.gpu_bundle.prebuilt import BUILDS, ROOT, TILES, name_of

# The sites with the most FLOPs in each case are timed with these tiles, or these many blockings.
_SITES, _BLOCKINGS = 4, 4
_TILES = [
    *(Tile(128, 256, 2, 4, 16, 4), Tile(256, 128, 4, 2, 32, 2), Tile(256, 64, 4, 1, 16, 4)),
    *(Tile(128, 128, 2, 2, 16, 3), Tile(128, 128, 2, 4, 32, 3), Tile(128, 64, 2, 2, 16, 4)),
]
_real_compiler = TvmBackend.compiler


class _Collector:
    """Builds as the tvm backend does and keeps a copy. Eager PyTorch then answers the call."""

    def __init__(self, settings: Settings, target: str, out: Path, sites: Any) -> None:
        self._real: Any = _real_compiler(TvmBackend(), replace(settings, target=target))
        self._precision, self._out, self._sites = settings.precision, out, sites
        self.key = ["collected", str(out), self._real.key]
        self.missing_hardware = None if sites is None else "a GPU, so it is only built"

    def build(self, context: Context, folder: Path) -> None:
        copy = self._out / BUILDS / name_of(context.graph(), self._precision)
        if not copy.exists():
            copy.mkdir(parents=True)
            self._real.build(context, copy)
        if self._sites is not None:
            for site in self._real.sites(context):
                self._sites[site, self._real, context] += site.flops

    def load(self, context: Context, folder: Path) -> EagerExecutable:
        return EagerExecutable(context.graph(), widen=True)


@contextlib.contextmanager
def _collecting(*arguments: Any) -> Iterator[None]:
    with mock.patch.object(TvmBackend, "compiler", lambda _, x: _Collector(x, *arguments)):
        yield


def for_case(name: str, target: str, out: Path) -> None:
    sites: Counter[Any] = Counter()
    with no_init_weights():  # Builds do not depend on the weights' values.
        model, call = CASES[name](torch.device("cpu"))
    with _collecting(target, out, sites), torch.no_grad():
        accel.compile(model, "tvm", target, example=call, strict=True)
    count = 1 if name == "tiny" else _SITES
    _write_tiles([site for site, _ in sites.most_common(count)], out / TILES / name)


def for_tests(expression: str, target: str, out: Path) -> None:
    with _collecting(target, out, None):
        if pytest.main([str(ROOT / CONTRACT), "-q", "-k", expression]):
            raise accel.AccelError("The contract tests fail even on eager PyTorch. See above.")


def _write_tiles(sites: list[Any], folder: Path) -> None:
    folder.mkdir(parents=True)
    buffers: list[Buffer] = []
    steps = []
    tiles = [{"kernel": "gemm", **asdict(tile)} for tile in _TILES]
    for number, (site, compiler, context) in enumerate(sites):
        views = []
        for shape, dtype in zip(site.shapes, site.launch().dtypes.values(), strict=True):
            views.append(View(len(buffers), 0, shape, dense_strides(shape)))
            buffers.append(Buffer("arena", dtype, math.prod(shape)))
        default, *others = site.space()
        for choice in [default, *([x for x in others if x in tiles] or others[: _BLOCKINGS - 1])]:
            launch = site.launch(choice)
            shutil.copy(compiler.kernel(context, launch) / f"{launch.symbol}{SUFFIX}", folder)
            attrs = launch.attrs | {"site": f"{number}: {site.label}", "choice": choice}
            steps.append(Step("kernel", attrs, views[:-1], views[-1]))
    Plan(buffers, steps, [], 0, 0.0).save(folder / PLAN)


def spills(out: Path) -> list[str]:
    used = (json.loads(path.read_bytes()) for path in (out / BUILDS).glob(f"*/{RESOURCES}"))
    return sorted({name for each in used for name, x in each.items() if x["spilled_bytes"]})
