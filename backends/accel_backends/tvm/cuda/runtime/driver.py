"""The few calls of NVIDIA's driver that we make. They need no CUDA toolkit and no GPU PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from accel.errors import AccelError

_Handle, _Address = c_void_p, c_uint64
# As cuda.h declares them. Each returns a status.
SIGNATURES: dict[str, list[Any]] = {
    "cuCtxPopCurrent_v2": [POINTER(_Handle)],
    "cuCtxPushCurrent_v2": [_Handle],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(_Handle), c_int],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGraphDestroy": [_Handle],
    "cuGraphExecDestroy": [_Handle],
    "cuGraphInstantiateWithFlags": [POINTER(_Handle), _Handle, c_uint64],
    "cuGraphLaunch": [_Handle, _Handle],
    "cuInit": [c_uint],
    "cuLaunchKernel": [_Handle, *[c_uint] * 7, _Handle, POINTER(c_void_p), POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(_Address), c_size_t],
    "cuMemFree_v2": [_Address],
    "cuMemcpyDtoH_v2": [c_void_p, _Address, c_size_t],
    "cuMemcpyHtoD_v2": [_Address, c_void_p, c_size_t],
    "cuModuleGetFunction": [POINTER(_Handle), _Handle, c_char_p],
    "cuModuleLoadData": [POINTER(_Handle), c_void_p],
    "cuStreamBeginCapture_v2": [_Handle, c_int],
    "cuStreamCreate": [POINTER(_Handle), c_uint],
    "cuStreamDestroy_v2": [_Handle],
    "cuStreamEndCapture": [_Handle, POINTER(_Handle)],
    "cuStreamSynchronize": [_Handle],
}
DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
STREAM_NON_BLOCKING = 1
STREAM_CAPTURE_MODE_RELAXED = 2


class DriverError(AccelError):
    """The driver is missing, or has refused a call."""


@functools.cache
def library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DriverError("NVIDIA's driver, libcuda.so.1, is not installed") from error


def _function(loaded: Any, name: str) -> Any:
    function = getattr(loaded, name)
    function.argtypes = SIGNATURES[name]
    return function


def call(name: str, *args: Any) -> None:
    if status := _function(library(), name)(*args):
        text = c_char_p()
        _function(library(), "cuGetErrorName")(status, byref(text))
        raise DriverError(f"{name} failed with {text.value.decode() if text.value else status}")


def fetch(name: str, *args: Any) -> int:
    """Make a call whose first argument receives its result."""
    result = SIGNATURES[name][0]._type_()
    call(name, byref(result), *args)
    return result.value


def _device(ordinal: int) -> int:
    call("cuInit", 0)
    return fetch("cuDeviceGet", ordinal)


def capability(ordinal: int) -> int:
    device = _device(ordinal)
    major = fetch("cuDeviceGetAttribute", DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    return 10 * major + fetch(
        "cuDeviceGetAttribute", DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
    )


class Context:
    """A GPU's primary context, which is also PyTorch's. It lasts as long as the process."""

    def __init__(self, ordinal: int) -> None:
        self._library = library()
        self._handle = fetch("cuDevicePrimaryCtxRetain", _device(ordinal))
        self._functions: dict[bytes, int] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2")

    def function(self, symbol: str, image: bytes) -> int:
        """Kernels stay loaded: they are small, and a graph may still name them."""
        if image not in self._functions:
            with self.current():
                module = fetch("cuModuleLoadData", image)
                self._functions[image] = fetch("cuModuleGetFunction", module, symbol.encode())
        return self._functions[image]

    def release(self, name: str, handle: int) -> None:
        """Free something from a finaliser, which runs on any thread and cannot report a fault."""
        names = "cuCtxPushCurrent_v2", name, "cuCtxPopCurrent_v2"
        push, free, pop = (_function(self._library, each) for each in names)
        if not push(self._handle):
            free(handle)
            pop(byref(_Handle()))


@functools.cache
def context(ordinal: int) -> Context:
    return Context(ordinal)


def launch(
    function: int,
    blocks: int,
    threads: int,
    stream: int,
    addresses: Sequence[int],
    numbers: Sequence[int],
) -> None:
    if not blocks:  # An empty tensor, for which the driver refuses a launch.
        return
    values = [*map(_Address, addresses), *map(c_int, numbers)]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)
