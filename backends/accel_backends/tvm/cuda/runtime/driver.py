"""NVIDIA's driver, through NVIDIA's bindings. It needs no CUDA toolkit and no GPU PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from accel.errors import AccelError

from .image import loadable


class DriverError(AccelError):
    """The driver is missing, or has refused a call."""


@functools.cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DriverError('NVIDIA\'s bindings, in the "cuda" extra, are not installed') from error
    return driver


def call(name: str, *args: Any) -> Any:
    """Return the call's result, if it has one."""
    function = getattr(bindings(), name)
    try:
        status, *results = function(*args)
    except RuntimeError as error:
        raise DriverError("NVIDIA's driver, libcuda.so.1, is not installed") from error
    if int(status):
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _device(ordinal: int) -> Any:
    call("cuInit", 0)
    return call("cuDeviceGet", ordinal)


def _attribute(name: str, ordinal: int) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", attribute, _device(ordinal))


def capability(ordinal: int) -> int:
    major, minor = (_attribute(f"COMPUTE_CAPABILITY_{x}", ordinal) for x in ("MAJOR", "MINOR"))
    return 10 * major + minor


def multiprocessors(ordinal: int) -> int:
    return _attribute("MULTIPROCESSOR_COUNT", ordinal)


class Context:
    """A GPU's primary context, which is also PyTorch's. It lasts as long as the process."""

    def __init__(self, ordinal: int) -> None:
        device = _device(ordinal)
        self.name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self._capability = capability(ordinal)
        self._handle = call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def function(self, symbol: str, image: bytes, shared_bytes: int) -> Any:
        """Kernels stay loaded: they are small, and a graph may still name them."""
        if image not in self._functions:
            code, needed = loadable(image, self._capability)
            _require_driver(needed)
            with self.current():
                module = call("cuModuleLoadData", code)
                function = call("cuModuleGetFunction", module, symbol.encode())
                attributes = bindings().CUfunction_attribute
                most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, most, shared_bytes)
            self._functions[image] = function
        return self._functions[image]

    def release(self, name: str, handle: object) -> None:
        """Free something from a finaliser, which runs on any thread and cannot report a fault."""
        with contextlib.suppress(DriverError), self.current():
            call(name, handle)


def _require_driver(needed: tuple[int, int]) -> None:
    major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
    if (major, minor) < needed:
        raise DriverError(
            f"NVIDIA's driver is too old: it supports CUDA {major}.{minor}, and these kernels need "
            f"{needed[0]}.{needed[1]}. Update it, or install the NVRTC and the cuda-bindings of "
            f"CUDA {major}.{minor}"
        )


@functools.cache
def context(ordinal: int) -> Context:
    return Context(ordinal)


def launch(
    function: Any,
    blocks: int,
    threads: int,
    shared_bytes: int,
    stream: int,
    addresses: Sequence[int],
    numbers: Sequence[int],
) -> None:
    if not blocks:  # An empty tensor, for which the driver refuses a launch.
        return
    kinds = (ctypes.c_void_p,) * len(addresses) + (ctypes.c_int,) * len(numbers)
    grid, parameters = (blocks, 1, 1, threads, 1, 1), ((*addresses, *numbers), kinds)
    call("cuLaunchKernel", function, *grid, shared_bytes, stream, parameters, 0)
