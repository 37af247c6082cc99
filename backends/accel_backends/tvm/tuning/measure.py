"""Runs trials, here or on an RPC server. This is the code of the measuring processes."""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from ..tir import objects
from .interface import Call, Machine, Tensor, Trial

# A prime, so that the values do not repeat along any axis of a tensor.
NOISE_VALUES = 262_139
MAX_SAMPLES = 60
# A candidate this much slower than the default gets no second run.
HOPELESS = 2.5
_LOADER = "accel.load_objects"


@dataclass(frozen=True)
class Effort:
    """The fewest runs of each kernel, and the time to spend on more."""

    samples: int
    seconds: float

    def wants_more(self, times: Sequence[float]) -> bool:
        return len(times) < self.samples or (sum(times) < self.seconds and len(times) < MAX_SAMPLES)


@dataclass(frozen=True)
class Measurement:
    """Each trial's times, run by run, unless there is an `error`."""

    machine: Machine
    times: Sequence[Sequence[float]] = ()
    error: str | None = None


_open: list[tuple[rpc.RPCSession, Any, Machine]] = []


def connect(server: list[Any] | None, device_kind: str, seconds: float) -> Machine:
    """Open the session for one `compare`. A server ends it after `seconds`."""
    disconnect()
    session = rpc.connect(*server, session_timeout=seconds) if server else rpc.LocalSession()
    device = session.device(device_kind)
    if device_kind != "cpu":
        model = f"sm_{device.compute_version.replace('.', '')}" if device.exist else ""
    else:
        try:
            model = str(session.get_function("tvm.codegen.llvm.GetHostCPUName")())
        except AttributeError:  # The server has only TVM's runtime.
            model = ""
    machine = Machine(
        address=f"{server[0]}:{server[1]}" if server else "local",
        model=model,
        threads=int(session.get_function("runtime.NumThreads")()),
    )
    _open.append((session, device, machine))
    return machine


def disconnect() -> None:
    while _open:
        session = _open.pop()[0]
        # An error's traceback may hold the session, and the server would then stay busy.
        with contextlib.suppress(RuntimeError):
            session.get_function("CloseRPCConnection")()


@contextlib.contextmanager
def _session() -> Iterator[tuple[rpc.RPCSession, Any, Machine]]:
    session = _open[0][0]
    try:
        yield _open[0]
    except Exception as error:
        try:
            session.get_function("runtime.NumThreads")()
        except Exception:
            raise ConnectionError("the connection to the worker broke") from error
        raise
    finally:
        disconnect()


@functools.lru_cache(maxsize=32)
def _normal(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(NOISE_VALUES, dtype=np.float32)


def _values(tensor: Tensor, threads: int) -> np.ndarray:
    shape, dtype = list(tensor["shape"]), np.dtype(tensor["dtype"])
    shape[0] *= threads if tensor.get("per_thread") else 1
    if "values" in tensor:
        return np.array(tensor["values"], dtype).reshape(shape)
    if "noise" not in tensor:
        return np.full(shape, 0 if dtype.kind in "iu" else np.nan, dtype)
    noise = tensor["noise"]
    values = np.resize(_normal(noise["seed"]) * np.float32(noise["scale"]), noise["shape"])
    values = values.transpose(noise["axes"]) if "axes" in noise else values
    return np.ascontiguousarray(values, dtype).reshape(shape)


def _load(library: Path, session: rpc.RPCSession) -> Any:
    if library.suffix == objects.SUFFIX and isinstance(session, rpc.LocalSession):
        # Through the session, whose tensors are handles that only its own modules take.
        tvm.register_global_func(_LOADER, lambda path: objects.load(Path(path)), override=True)
        return session.get_function(_LOADER)(str(library))
    name = secrets.token_hex(8) + library.suffix
    session.upload(str(library), name)
    return session.load_module(name)


class _Loaded:
    """A trial with its code and its tensors on the device."""

    def __init__(self, trial: Trial, session: rpc.RPCSession, device: Any, threads: int) -> None:
        module = _load(Path(trial["library"]), session)
        tensors = [tvm.runtime.tensor(_values(t, threads), device) for t in trial["tensors"]]

        def arguments(call: Call) -> list[Any]:
            named = (threads if arg == "threads" else arg for arg in call["args"])
            return [tensors[arg["tensor"]] if isinstance(arg, dict) else arg for arg in named]

        for call in trial["setup"]:
            module[call["symbol"]](*arguments(call))
        self._timers = [
            functools.partial(module[f"timed_{call['symbol']}"], *arguments(call))
            for call in trial["calls"]
        ]
        self._evict = session.get_function("cache_flush_cpu_non_first_arg")
        described = zip(trial["tensors"], tensors, strict=True)
        self._cold = [tensor for description, tensor in described if description.get("cold")]
        self._module, self.result = module, tensors[trial["result"]]

    def run(self) -> float:
        self._evict(0, *self._cold)
        return sum(timer() for timer in self._timers)


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2, without BLAS, whose idle threads would spin beside the kernels."""
    actual, expected = (x.ravel().astype(np.float32, copy=False) for x in (actual, expected))
    error, size = (np.square(x).sum(dtype=np.float64) for x in (actual - expected, expected))
    return math.sqrt(error / (size + 1e-300))


def compare(trials: list[Trial], tolerance: float, effort: Effort) -> Measurement:
    """Time the default, which is first, and any candidate alternately, under the same load."""
    with _session() as (session, device, machine):
        loaded = [_Loaded(trial, session, device, machine["threads"]) for trial in trials]
        for each in loaded:
            each.run()
        if len(loaded) > 1:
            distance = _distance(loaded[1].result.numpy(), loaded[0].result.numpy())
            if not distance <= tolerance:
                error = f"wrong result: off by {distance:.1e}, over {tolerance:.1e}"
                return Measurement(machine, error=error)
        times: list[list[float]] = [[] for _ in loaded]
        while effort.wants_more(times[0]):
            for each, column in zip(loaded, times, strict=True):
                column.append(each.run())
            if min(times[-1]) > HOPELESS * max(times[0]):
                break
        return Measurement(machine, times)
