"""The ways of running a model that are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from accel import machine, registry
from accel.dispatch.configuration import require_options, require_precision
from accel.errors import AccelError
from accel.model.components import select_components
from accel.protocol import Precision
from accel.tools.benchmarking.cases import describe, unique

BASELINE = "eager"
_KEYS = (
    *("backend", "target", "precision", "components", "options", "strict"),
    *("name", "dtype", "prepare"),
)
_HALF_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Contender:
    name: str
    compile: Mapping[str, Any] | None = None  # The arguments of `accel.compile`, if it is called.
    dtype: torch.dtype | None = None  # What its copy of the model is converted to.
    prepare: Callable[[Any], object] | None = None  # Changes that copy, before any `compile`.
    plain_attention: bool = False
    note: str | None = None
    skipped: bool = False

    @property
    def description(self) -> dict[str, Any]:
        dtype = self.dtype and str(self.dtype).removeprefix("torch.")
        given = {**(self.compile or {}), "dtype": dtype, "plain_attention": self.plain_attention}
        given["prepare"] = self.prepare is not None
        return describe({key: value for key, value in given.items() if value})


def resolve(
    modules: dict[str, nn.Module],
    device: torch.device,
    backends: Any,
    ablation: bool,
    shared: Mapping[str, Any],
) -> list[Contender]:
    """Return the baseline, and then the contenders that are compared with it."""
    if backends is None:
        installed = [name for name, state in registry.backends().items() if state.available]
        backends = [] if ablation else [name for name in installed if name != "eager"]
    if isinstance(backends, str | Mapping) or not isinstance(backends, Iterable):
        backends = [backends]
    dtypes = {weight.dtype for module in modules.values() for weight in module.parameters()}
    lacking = [_HALF_NAMES[x] for x in _HALF_NAMES if x in dtypes and machine.emulates(x, device)]
    baseline = Contender(BASELINE)
    if lacking:
        note = f"in fp32, because this processor has no {lacking[0]} arithmetic"
        baseline = Contender(BASELINE, dtype=torch.float32, note=note)
        shared = {**shared, "strict": True}  # A call that fell back would seem to hang.

    resolved = {BASELINE: baseline}
    steps = _ablation(modules, device, shared) if ablation else []
    for each in [*steps, *(_contender(modules, backend, shared) for backend in backends)]:
        name = unique(each.name, resolved)
        resolved[name] = replace(each, name=name)
    return list(resolved.values())


def require_function(name: str, value: object) -> None:
    if not (value is None or callable(value)):
        raise AccelError(f"{name} must be a function, not {type(value).__name__}.")


def _contender(modules: dict[str, nn.Module], given: Any, shared: Mapping[str, Any]) -> Contender:
    """Bad arguments raise now. An error that only the backend can find becomes a row."""
    own = dict(given) if isinstance(given, Mapping) else {"backend": given}
    if unknown := [key for key in own if key not in _KEYS]:
        raise AccelError(f"Unknown key {unknown[0]!r} in backends. Use: {', '.join(_KEYS)}.")
    name, dtype, prepare = (own.pop(key, None) for key in ("name", "dtype", "prepare"))
    require_function("prepare", prepare)
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise AccelError(f"dtype must be a floating-point type like torch.float16, not {dtype!r}.")
    if own == {"backend": None} and (dtype or prepare):
        return Contender(describe(str(name or "without accel")), None, dtype, prepare)
    arguments = {"backend": "auto", **shared, **own}
    backend, known = arguments["backend"], ["auto", *registry.backends()]
    if backend not in known:
        raise AccelError(f"Unknown backend {backend!r}. Choose one of: {', '.join(known)}.")
    require_precision(arguments["precision"])
    require_options(shared["options"])
    require_options(own.get("options"))
    own_options = own.pop("options", None) or {}
    arguments["options"] = {**(shared["options"] or {}), **own_options}
    if arguments["components"] is not None:
        arguments["components"] = list(select_components(modules, arguments["components"]))

    details = [f"{key}={value}" for key, value in (own | own_options).items() if key != "backend"]
    title = "captured eager" if backend == BASELINE else backend
    return Contender(describe(str(name or " ".join([title, *details]))), arguments, dtype, prepare)


def _ablation(
    modules: dict[str, nn.Module], device: torch.device, shared: Mapping[str, Any]
) -> list[Contender]:
    """Each step keeps what the earlier ones turned on."""
    half = torch.bfloat16 if device.type == "cpu" else torch.float16
    in_half = Contender("2: +16-bit", dtype=half, plain_attention=True)
    if machine.emulates(half, device):
        note = "this processor has no 16-bit arithmetic, so the later steps stay in fp32"
        in_half = replace(in_half, dtype=torch.float32, note=note, skipped=True)

    def compiled(name: str, precision: Precision, fuse_qkv: bool) -> Contender:
        own = {"backend": "inductor", "precision": precision, "options": {"fuse_qkv": fuse_qkv}}
        return _contender(modules, {**own, "name": name}, shared)

    return [
        Contender("1: fp32, plain attention", dtype=torch.float32, plain_attention=True),
        in_half,
        Contender("3: +SDPA", dtype=in_half.dtype),
        compiled("4: +compile", "auto", fuse_qkv=False),
        compiled("5: +fused QKV", "auto", fuse_qkv=True),
        compiled("6: +int8", "int8", fuse_qkv=True),
    ]
