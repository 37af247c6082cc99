"""The backends, found through the `accel.backends` entry point."""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from accel.errors import AccelError, summarise
from accel.protocol import Availability, Backend, Compiler, Settings

if TYPE_CHECKING:
    import torch


class NoBackendError(AccelError):
    """Nothing that is installed speeds up a model on the device."""


def backends() -> dict[str, Availability]:
    """Map each registered backend's name to whether it is `available`, and if not the `reason`."""
    return {name: _availability(entry) for name, entry in _registered().items()}


def choose(name: str, settings: Settings) -> tuple[str, Backend, Compiler]:
    """The named backend or, for "auto", the highest in rank that accepts the settings."""
    registered = _registered()
    if name == "auto":
        return _best(settings)
    if not isinstance(name, str) or name not in registered:
        known = ", ".join(["auto", *registered])
        raise AccelError(f"Unknown backend {name!r}. Choose one of: {known}.")
    availability = _availability(registered[name])
    if not availability.available:
        raise AccelError(f"The {name} backend is not available: {availability.reason}.")
    backend = registered[name].load()()
    return name, backend, backend.compiler(settings)


def ranked(device: torch.device) -> list[tuple[str, Backend]]:
    """The available backends that "auto" may use on a device, the highest in rank first."""
    available = {
        name: x.load()() for name, x in _registered().items() if _availability(x).available
    }
    ranks = {name: backend.rank(device) for name, backend in available.items()}
    usable = [(name, backend) for name, backend in available.items() if ranks[name] is not None]
    return sorted(usable, key=lambda each: -(ranks[each[0]] or 0))


def _registered() -> dict[str, EntryPoint]:
    entries = entry_points(group="accel.backends")
    return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.name)}


def _availability(entry: EntryPoint) -> Availability:
    try:
        return entry.load()().availability()
    except Exception as error:  # One broken plug-in must not hide the other backends.
        return Availability(
            False, f"{entry.value} fails to load ({summarise(error)}); reinstall it"
        )


def _best(settings: Settings) -> tuple[str, Backend, Compiler]:
    refusals = []
    for name, backend in ranked(settings.device):
        try:
            return name, backend, backend.compiler(settings)
        except AccelError as error:
            refusals.append(f"{name}: {error}")
    absences = [f"{name}: {x.reason}." for name, x in backends().items() if not x.available]
    if refusals:
        reasons = " ".join(refusals + absences)
        raise AccelError(f"No installed backend accepts these settings. {reasons}")
    is_served = settings.device.type in ("cpu", "cuda")
    remedy = " ".join(absences) if is_served else "The backends run on CPUs and NVIDIA GPUs."
    raise NoBackendError(
        f"No installed backend speeds up a model on {settings.device}. {remedy}".strip()
    )
