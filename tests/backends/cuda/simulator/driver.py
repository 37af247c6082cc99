"""Stands where libcuda does. Calls arrive through ctypes, so their marshalling is run too."""

from __future__ import annotations

import ctypes
import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_uint64
from types import SimpleNamespace

import numpy as np

from . import ptx
from .grid import Grid
from .memory import UNWRITTEN, GlobalMemory, require

INVALID_DEVICE, OUT_OF_MEMORY, LAUNCH_FAILED = 101, 2, 719
_NAMES = {
    INVALID_DEVICE: b"CUDA_ERROR_INVALID_DEVICE",
    OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY",
    LAUNCH_FAILED: b"CUDA_ERROR_LAUNCH_FAILED",
}
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuGetErrorName")
_CONTEXT, _ALIGNMENT = 0xC0FFEE, 256


def _put(address: int, value: int, kind: type = c_uint64) -> None:
    kind.from_address(address).value = value


class Driver:
    """Parameters that are annotated `int` are 32 bits wide, and the others 64."""

    def __init__(self, capability: int = 86) -> None:
        self.capability, self.free_bytes = capability, 2**30
        self.memory, self.calls, self.faults = GlobalMemory(), Counter(), []
        self.allocations: dict[int, np.ndarray] = {}
        self.objects: dict[int, object] = {}
        self._handles, self._depth = itertools.count(2**40), 0
        self._capturing: dict[int, list[tuple]] = {}
        names = (name for name in dir(self) if name.startswith("cu"))
        self.library = SimpleNamespace(**{name: self._export(name) for name in names})

    def _export(self, name: str) -> Callable:
        method = getattr(self, name)

        def guarded(*args: int) -> int:
            self.calls[name] += 1
            try:
                require(self._depth or name.startswith(_WITHOUT_CONTEXT), "no context is current")
                return method(*args) or 0
            except Exception as fault:  # ctypes would swallow it.
                self.faults.append(fault)
                return LAUNCH_FAILED

        parameters = inspect.signature(method).parameters.values()
        kinds = (c_uint32 if each.annotation == "int" else c_uint64 for each in parameters)
        return ctypes.CFUNCTYPE(c_int, *kinds)(guarded)

    def _create(self, result: int, value: object) -> None:
        self.objects[handle := next(self._handles)] = value
        _put(result, handle)

    def cuInit(self, flags: int):
        require(flags == 0, "flags must be 0")

    def cuGetErrorName(self, status: int, result):
        ctypes.c_char_p.from_address(result).value = _NAMES[status]

    def cuDeviceGet(self, result, ordinal: int):
        return INVALID_DEVICE if ordinal else _put(result, 0, c_int)

    def cuDeviceGetAttribute(self, result, attribute: int, device: int):
        _put(result, {75: self.capability // 10, 76: self.capability % 10}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, result, device: int):
        _put(result, _CONTEXT)

    def cuCtxPushCurrent_v2(self, context):
        require(context == _CONTEXT, "not a context")
        self._depth += 1

    def cuCtxPopCurrent_v2(self, result):
        self._depth -= 1

    def cuMemAlloc_v2(self, result, size):
        require(size > 0, "an empty allocation")
        if size > self.free_bytes:
            return OUT_OF_MEMORY
        data = np.full(size + _ALIGNMENT, UNWRITTEN, np.uint8)
        start = data.ctypes.data + -data.ctypes.data % _ALIGNMENT
        self.allocations[start] = data
        self.memory.add(start, size)
        return _put(result, start)

    def cuMemFree_v2(self, address):
        self.memory.remove(address)
        del self.allocations[address]

    def cuMemcpyHtoD_v2(self, target, source, size):
        require(not self._capturing, "a copy during a capture")
        ctypes.memmove(self.memory.span(target, target + size).ctypes.data, source, size)

    def cuMemcpyDtoH_v2(self, target, source, size):
        require(not self._capturing, "a copy during a capture")
        ctypes.memmove(target, self.memory.span(source, source + size).ctypes.data, size)

    def cuModuleLoadData(self, result, image):
        magic, _, header, size = ptx.HEADER.unpack(ctypes.string_at(image, ptx.HEADER.size))
        require(magic == ptx.MAGIC, "not a fat binary")
        self._create(result, ptx.parse(ctypes.string_at(image, header + size)))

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
        others = blocks_y, blocks_z, threads_y, threads_z, shared_bytes, extra
        require(blocks and threads == kernel.threads and others == (1, 1, 1, 1, 0, 0), "a bad grid")
        pointers = (c_uint64 * len(kernel.parameter_bits)).from_address(parameters)
        arguments = [
            (c_uint64 if bits == 64 else c_uint32).from_address(pointer).value
            for pointer, bits in zip(pointers, kernel.parameter_bits.values(), strict=True)
        ]
        if stream in self._capturing:
            self._capturing[stream].append((kernel, blocks, arguments))
        else:
            require(not self._capturing, "a launch beside a capture")
            Grid(kernel, blocks, arguments, self.memory).run()

    def cuStreamCreate(self, result, flags: int):
        self._create(result, "stream")

    def cuStreamDestroy_v2(self, stream):
        del self.objects[stream]

    def cuStreamSynchronize(self, stream):
        require(stream not in self._capturing, "waiting for a stream that is being captured")

    def cuStreamBeginCapture_v2(self, stream, mode: int):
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
