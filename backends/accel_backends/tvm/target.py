"""From the user's `target` to a description of it, and to a processor's features."""

from collections.abc import Mapping
from typing import Any

import torch
import tvm
from tvm.target import codegen

from accel.errors import AccelError

from .host import host_features

_EXAMPLES = (
    'None for the model\'s device, or a string such as "llvm -mcpu=cascadelake", "cuda" or '
    '"nvidia/geforce-rtx-3070"'
)
_ARCHITECTURES = ("x86_64", "aarch64", "arm64", "riscv64")


def kind_of(target: str | Mapping[str, Any] | None, device: torch.device) -> str:
    if target is not None:
        return describe(target)["kind"]
    if device.type != "cuda":
        return "llvm"
    return "rocm" if torch.version.hip else "cuda"


def target_features(target: str | Mapping[str, Any]) -> frozenset[str]:
    description = describe(target)
    if description["kind"] != "llvm":
        raise AccelError(
            f"The tvm backend builds only for CPUs and NVIDIA GPUs, and target {target!r} is of "
            f'kind "{description["kind"]}". Pass {_EXAMPLES}.'
        )
    _check_architecture(description, target)
    tvm_target(description, target)
    if not {"mcpu", "mattr", "mtriple"} & description.keys() or description.get("mcpu") == "native":
        return host_features()
    triple = description.get("mtriple", codegen.llvm_get_system_triple())
    processors = codegen.llvm_get_cpu_archlist(
        tvm_target({"kind": "llvm", "mtriple": triple}, target)
    )
    if description.get("mcpu", "generic") not in (*processors, "generic"):
        raise AccelError(
            f"Unknown processor {description['mcpu']!r} in target {target!r}. "
            f"Choose one of: {', '.join(sorted(processors))}."
        )
    return frozenset(codegen.llvm_get_cpu_features(tvm_target(description, target)))


def describe(target: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(target, Mapping) and "kind" in target:
        return dict(target)
    if not isinstance(target, str) or not target.strip():
        raise AccelError(f"Unknown target {target!r}. Pass {_EXAMPLES}.")
    kind, *flags = target.split()
    if kind in tvm.target.list_tags():
        return dict(tvm_target(kind, target).export())
    if kind not in tvm.target.Target.list_kinds():
        raise AccelError(f"Unknown target {target!r}. Pass {_EXAMPLES}.")
    # TVM no longer reads this form, but it is the one that people know.
    description: dict[str, Any] = {"kind": kind}
    for flag in flags:
        name, _, value = flag.lstrip("-").partition("=")
        number_or_text = int(value) if value.isdigit() else value
        description[name] = value.split(",") if name == "mattr" else number_or_text
    return description


def _check_architecture(description: Mapping[str, Any], given: object) -> None:
    """LLVM crashes the process when it is asked about an architecture that it lacks."""
    architecture = str(description.get("mtriple", "x86_64")).partition("-")[0]
    if architecture not in _ARCHITECTURES:
        raise AccelError(
            f"Unknown architecture {architecture!r} in target {given!r}. Begin mtriple with one "
            f"of: {', '.join(_ARCHITECTURES)}."
        )


def tvm_target(description: object, given: object) -> tvm.target.Target:
    try:
        return tvm.target.Target(description)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise AccelError(f"TVM rejects target {given!r}: {cause} Pass {_EXAMPLES}.") from error
