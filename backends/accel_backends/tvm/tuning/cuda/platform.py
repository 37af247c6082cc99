"""A generation of NVIDIA GPUs as a tuning target."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tvm

from accel.errors import AccelError
from accel.protocol import Context

from ...cuda.gpu import Gpu, records_name
from ...cuda.kernels.launch import Launch
from ...cuda.sites import Site
from ...runtime.layout import dense_strides
from ..interface import Call, Choice, Machine, Noise, Tensor, Trial
from . import launcher


@dataclass
class CudaPlatform:
    """`any_later` is for a bare "cuda", which stands for every GPU that runs its builds."""

    gpu: Gpu
    any_later: bool
    sites: Callable[[Context], Sequence[Site]]
    # Compiles through the store, where later builds find the result.
    image: Callable[[Launch], bytes]
    _locks: dict[str, threading.Lock] = field(default_factory=dict)

    device = "cuda"

    @property
    def name(self) -> str:
        return records_name(self.gpu, self.any_later)

    @property
    def target(self) -> tvm.target.Target:
        return tvm.target.Target({"kind": "cuda", "arch": self.gpu.name})

    def trial(self, site: Site, choice: Choice | None, folder: Path) -> Trial:
        launch = site.launch(choice)
        library = folder / f"{launch.symbol}.so"
        with self._locks.setdefault(launch.symbol, threading.Lock()):
            if not library.exists():
                try:
                    image = self.image(launch)
                except AccelError as error:
                    if choice is None:
                        raise
                    raise RuntimeError(error) from error  # nvcc works, so the candidate is at fault
                count = len(launch.dtypes)
                launcher.write(launch.symbol, image, count, len(launch.sizes) + 2 * count, library)
        tensors, numbers = [], list(launch.sizes.values())
        for seed, (name, shape) in enumerate(zip(launch.dtypes, site.shapes, strict=True)):
            tensors.append(Tensor(shape=shape, dtype=launch.dtypes[name]))
            if name != "out":
                scale = shape[-1] ** -0.5 if name == "weights" else 1.0
                tensors[-1]["noise"] = Noise(seed=seed, scale=scale, shape=shape)
            numbers += [dense_strides(shape)[axis] * (shape[axis] > 1) for axis in (0, 1)]
        pointers = [{"tensor": position} for position in range(len(tensors))]
        args = [launch.blocks, launch.kernel.threads, *pointers, *numbers]
        calls = [Call(symbol=launch.symbol, args=args)]  # type: ignore[typeddict-item]
        return Trial(
            library=str(library), tensors=tensors, setup=[], calls=calls, result=len(tensors) - 1
        )

    def refusal(self, machine: Machine) -> str | None:
        address, model = machine["address"], machine["model"]
        if not model:
            return (
                f"TVM finds no NVIDIA GPU on the {address} machine. Check its driver, and that "
                "CUDA's libcudart.so.13 is on its library path."
            )
        capability = int(model.removeprefix("sm_"))
        if capability == self.gpu.capability or (
            self.any_later and capability > self.gpu.capability
        ):
            return None
        return (
            f"The {address} machine has an {model}, which cannot measure for an {self.gpu.name}. "
            f'Pass target="cuda -arch={model}", or use other workers.'
        )
