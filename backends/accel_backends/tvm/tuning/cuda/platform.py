"""A generation of NVIDIA GPUs as a tuning target."""

import threading
from pathlib import Path

from accel.errors import AccelError

from ...cuda.kernels.launch import Launch
from ...cuda.runtime.image import SUFFIX
from ...cuda.sites import CudaSite
from ...records import Choice
from ...runtime.layout import broadcast_strides
from ..interface import Call, Noise, Platform, Tensor, Trial
from . import timer


class CudaPlatform(Platform):
    device = "cuda"

    def image(self, launch: Launch) -> bytes:
        return (self.compiled(launch) / f"{launch.symbol}{SUFFIX}").read_bytes()

    def trial(self, site: CudaSite, choice: Choice | None, folder: Path) -> Trial:
        launch = site.launch(choice)
        library = folder / f"{launch.symbol}.so"
        with self._locks.setdefault(launch.symbol, threading.Lock()):
            if not library.exists():
                try:
                    image = self.image(launch)
                except AccelError as error:
                    if choice is None:
                        raise
                    raise RuntimeError(error) from error  # NVRTC works: the candidate is at fault
                timer.write(launch, image, library)
        tensors, numbers = [], launch.numbers
        for seed, (name, shape) in enumerate(zip(launch.dtypes, site.shapes, strict=True)):
            tensors.append(Tensor(shape=shape, dtype=launch.dtypes[name]))
            if name != "out":
                scale = shape[-1] ** -0.5 if name == "weights" else 1.0
                tensors[-1]["noise"] = Noise(seed=seed, scale=scale, shape=shape)
            numbers += broadcast_strides(shape)[:2]
        if launch.scratch_bytes:  # As integers it starts at zero, which its counters need.
            tensors.append(Tensor(shape=[launch.scratch_bytes // 4], dtype="int32"))
        pointers = [{"tensor": position} for position in range(len(tensors))]
        args = [launch.blocks, launch.kernel.threads, *pointers, *numbers]
        calls = [Call(symbol=launch.symbol, args=args)]  # type: ignore[typeddict-item]
        return Trial(
            library=str(library),
            tensors=tensors,
            setup=[],
            calls=calls,
            result=len(site.shapes) - 1,
        )
