"""Stands where libcuda does, so that NVIDIA's bindings and their marshalling are run too."""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import os
import struct
from collections import Counter
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_uint64
from pathlib import Path

import numpy as np

from . import ptx
from .grid import Grid
from .memory import UNWRITTEN, GlobalMemory, require

OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT, LAUNCH_FAILED = 2, 100, 101, 201, 719
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")
_ALIGNMENT, _handles = 256, itertools.count(2**40)
_MULTIPROCESSORS, _MAJOR, _MINOR, _MOST_DYNAMIC_BYTES = 16, 75, 76, 8
# An ELF header's offsets, and then the sizes and counts, of its two tables.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


def _put(address: int, value: int, kind: type = c_uint64) -> None:
    kind.from_address(address).value = value


class Driver:
    """Parameters that are annotated `int` are 32 bits wide, and the others 64."""

    current: Driver | None = None  # Without one, the machine has a driver and no GPU.

    def __init__(self, capability: int = 86, multiprocessors: int = 46) -> None:
        self.capability, self.multiprocessors = capability, multiprocessors
        self.version, self.free_bytes = 99_000, 2**30
        self.memory, self.calls, self.faults = GlobalMemory(), Counter(), []
        self.allocations: dict[int, np.ndarray] = {}
        self.objects: dict[int, object] = {}
        self._context, self._depth = next(_handles), 0
        self._capturing: dict[int, list[tuple]] = {}

    def answer(self, name: str, *args: int) -> int:
        self.calls[name] += 1
        if name == "cuCtxPushCurrent" and args[0] != self._context:
            return INVALID_CONTEXT  # An earlier GPU's memory is being collected.
        try:
            require(self._depth or name.startswith(_WITHOUT_CONTEXT), "no context is current")
            return getattr(self, name)(*args) or 0
        except Exception as fault:  # ctypes would swallow it.
            self.faults.append(fault)
            return LAUNCH_FAILED

    def _create(self, result: int, value: object) -> None:
        self.objects[handle := next(_handles)] = value
        _put(result, handle)

    def cuInit(self, flags: int):
        require(flags == 0, "flags must be 0")

    def cuDriverGetVersion(self, result):
        _put(result, self.version, c_int)

    def cuDeviceGetName(self, result, size: int, device: int):
        name = f"Simulated sm_{self.capability}\0".encode()
        ctypes.memmove(result, name, len(name))

    def cuDeviceGet(self, result, ordinal: int):
        return INVALID_DEVICE if ordinal else _put(result, 0, c_int)

    def cuDeviceGetAttribute(self, result, attribute: int, device: int):
        major, minor = divmod(self.capability, 10)
        values = {_MULTIPROCESSORS: self.multiprocessors, _MAJOR: major, _MINOR: minor}
        _put(result, values[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, result, device: int):
        _put(result, self._context)

    def cuCtxPushCurrent(self, context):
        self._depth += 1

    def cuCtxPopCurrent(self, result):
        self._depth -= 1

    def cuMemAlloc(self, result, size):
        require(size > 0, "an empty allocation")
        if size > self.free_bytes:
            return OUT_OF_MEMORY
        data = np.full(size + _ALIGNMENT, UNWRITTEN, np.uint8)
        start = data.ctypes.data + -data.ctypes.data % _ALIGNMENT
        self.allocations[start] = data
        self.memory.add(start, size)
        return _put(result, start)

    def cuMemFree(self, address):
        self.memory.remove(address)
        del self.allocations[address]

    def cuMemcpyHtoD(self, target, source, size):
        require(not self._capturing, "a copy during a capture")
        ctypes.memmove(self.memory.span(target, target + size).ctypes.data, source, size)

    def cuMemcpyDtoH(self, target, source, size):
        require(not self._capturing, "a copy during a capture")
        ctypes.memmove(target, self.memory.span(source, source + size).ctypes.data, size)

    def cuModuleLoadData(self, result, image):
        """Machine code is not simulated, so the PTX that follows it runs in its place."""
        if is_machine_code := ctypes.string_at(image, 4) == b"\x7fELF":
            first, second, *sizes = _ELF_TABLES.unpack(ctypes.string_at(image, _ELF_TABLES.size))
            image += max(first + sizes[0] * sizes[1], second + sizes[2] * sizes[3]) + 1
        kernel = ptx.parse(ctypes.string_at(image).decode())
        is_alike = kernel.capability // 10 == self.capability // 10 or not is_machine_code
        require(kernel.capability <= self.capability and is_alike, "code for another GPU")
        self._create(result, kernel)

    def cuFuncSetAttribute(self, function, attribute: int, value: int):
        most = (64 if self.capability < 80 else 99) * 1024 - self.objects[function].shared_bytes
        require(attribute == _MOST_DYNAMIC_BYTES and value <= most, "too much shared memory")
        self.objects[function].most_dynamic_bytes = value

    def cuModuleGetFunction(self, result, module, name):
        require(self.objects[module].name.encode() == ctypes.string_at(name), "no such kernel")
        self._create(result, self.objects[module])

    def cuLaunchKernel(
        self,
        function,
        blocks: int,
        blocks_y: int,
        blocks_z: int,
        threads: int,
        threads_y: int,
        threads_z: int,
        shared_bytes: int,
        stream,
        parameters,
        extra,
    ):
        kernel = self.objects[function]
        others = blocks_y, blocks_z, threads_y, threads_z, extra
        require(blocks and threads == kernel.threads and others == (1, 1, 1, 1, 0), "a bad grid")
        require(shared_bytes <= kernel.most_dynamic_bytes, "shared memory that was not asked for")
        pointers = (c_uint64 * len(kernel.parameter_bits)).from_address(parameters)
        arguments = [
            (c_uint64 if bits == 64 else c_uint32).from_address(pointer).value
            for pointer, bits in zip(pointers, kernel.parameter_bits.values(), strict=True)
        ]
        if stream in self._capturing:
            self._capturing[stream].append((kernel, blocks, shared_bytes, arguments))
        else:
            require(not self._capturing, "a launch beside a capture")
            Grid(kernel, blocks, shared_bytes, arguments, self.memory).run()

    def cuStreamCreate(self, result, flags: int):
        self._create(result, "stream")

    def cuStreamDestroy(self, stream):
        del self.objects[stream]

    def cuStreamSynchronize(self, stream):
        require(stream not in self._capturing, "waiting for a stream that is being captured")

    def cuStreamBeginCapture(self, stream, mode: int):
        require(self.objects.get(stream) == "stream", "only a created stream can be captured")
        self._capturing[stream] = []

    def cuStreamEndCapture(self, stream, result):
        self._create(result, self._capturing.pop(stream))

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._create(result, tuple(self.objects[graph]))

    def cuGraphLaunch(self, graph, stream):
        require(isinstance(self.objects[graph], tuple), "not an executable graph")
        for launch in self.objects[graph]:
            Grid(*launch, self.memory).run()

    def cuGraphDestroy(self, graph):
        del self.objects[graph]

    def cuGraphExecDestroy(self, graph):
        del self.objects[graph]


def _export(name: str) -> Callable[..., int]:
    _, *parameters = inspect.signature(getattr(Driver, name)).parameters.values()
    kinds = (c_uint32 if each.annotation == "int" else c_uint64 for each in parameters)
    return ctypes.CFUNCTYPE(c_int, *kinds)(
        lambda *args: Driver.current.answer(name, *args) if Driver.current else NO_DEVICE
    )


@functools.cache
def install(library: Path) -> object:
    """Make what `stub.write` wrote this process's driver. The result keeps the callbacks."""
    from cuda.bindings import driver

    exports = {
        name: _export(name) for name in dir(Driver) if name[:2] == "cu" and name[2].isupper()
    }
    ctypes.CDLL(str(library))
    for name, function in exports.items():
        os.putenv(name, str(ctypes.cast(function, ctypes.c_void_p).value))
    driver.cuInit(0)  # The bindings look every function up at their first call.
    for name in exports:
        os.unsetenv(name)
    return exports
