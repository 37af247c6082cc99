"""NVIDIA's run-time compiler, which a PyTorch with CUDA brings along. This does not import TVM."""

import functools
from typing import Any

from accel.errors import AccelError


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return nvrtc


def version() -> str | None:
    """None if NVRTC or NVIDIA's bindings are missing."""
    return "{1}.{2}".format(*_library().nvrtcVersion()) if _library() else None


def compiled(name: str, source: str, capability: int) -> tuple[bytes, bytes, str]:
    """The machine code, the PTX, and what ptxas says of them."""
    if (nvrtc := _library()) is None:
        raise AccelError(
            'Building for a GPU needs NVRTC and its bindings. Install the "cuda" extra: '
            '`pip install ".[cuda]"` in accel\'s source folder.'
        )
    if capability not in (known := nvrtc.nvrtcGetSupportedArchs()[1]):
        raise AccelError(
            f"NVRTC {version()} cannot build for sm_{capability}. Upgrade nvidia-cuda-nvrtc, or "
            f'name an earlier GPU, as in target="cuda -arch=sm_80". It knows: {known}.'
        )
    program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])[1]

    def output(what: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    flags = [f"--gpu-architecture=sm_{capability}", "--ptxas-options=-v", "--disable-warnings"]
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])
        log = output("ProgramLog").decode(errors="replace").strip("\0\n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise AccelError(f"NVRTC {version()} failed on {name} ({status.name}): {log[-500:]}")
        return output("CUBIN"), output("PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
