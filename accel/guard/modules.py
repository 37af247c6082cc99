"""The parts of an `nn.Module` that decide what it computes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from accel.errors import UnsupportedError
from accel.guard import origins, quantised, weight_norm
from accel.guard.watch import Watch
from accel.model import swap

TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
HAS_GATHERING_HOOKS = "_output_capturing_hooks_installed"

# Bookkeeping. Where one of these stands for a hook, the hook also shows as a patched `forward`.
_IGNORED = frozenset(
    (vars(nn.Module()).keys() - {"training"})
    | {"forward", "_compiled_call_impl", "_old_forward", "_hf_hook", "_diffusers_hook"}
    | {"peft_config", "_hf_peft_config_loaded", "_prepare_peft_config_and_adapter"}
    | {"name_or_path", "_is_hf_initialized", HAS_GATHERING_HOOKS}
    | {*swap.ADDED, "hf_device_map", "_weight_conversions", "extra_repr"}
)


def attributes(module: nn.Module, apart_from: Collection[str] = ()) -> dict[str, Any]:
    items = sorted(vars(module).items())
    return {name: value for name, value in items if name not in _IGNORED and name not in apart_from}


def watch_module(watch: Watch, module: nn.Module, apart_from: Collection[str] = ()) -> None:
    watch.type_of(module)
    if apart_from:
        watch.all_but(vars(module), apart_from)
    else:
        watch.container(vars(module))
    for name in TABLES:
        watch.container(vars(module)[name])


def require_unhooked(module: nn.Module, name: str, may_be_normed: bool = False) -> None:
    """A hook must run on every call, so no graph can stand in for it."""
    is_unpatched = swap.is_unpatched(module, vars(module).get("forward"))
    if not (is_unpatched or (may_be_normed and quantised.is_cast(module))):
        cause = "offloaded" if "_hf_hook" in vars(module) else "given another `forward`"
        raise UnsupportedError(f"{name} has been {cause}")
    if len(hooks(module)) > (len(weight_norm.hooks(module)) if may_be_normed else 0):
        raise UnsupportedError(f"{name} has a forward hook")


def hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    after = {n: hook for n, hook in module._forward_hooks.items() if not _gathers_outputs(hook)}
    return module._forward_pre_hooks | after


def gathering_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return {n: hook for n, hook in module._forward_hooks.items() if _gathers_outputs(hook)}


def installs_gathering_hooks(module: nn.Module) -> bool:
    """Whether its `forward` puts them on its layers when first asked, and collects from them."""
    return origins.wrapper_from("capture_outputs", type(module).forward) is not None


def _gathers_outputs(hook: Callable[..., Any]) -> bool:
    """transformers returns hidden states through permanent hooks, which a graph does capture."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
