"""The backends, found through the `accel.backends` entry point."""

from __future__ import annotations

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from accel.errors import AccelError, summarise
from accel.protocol import Availability, Backend

if TYPE_CHECKING:
    import torch


def backends() -> dict[str, Availability]:
    """Map each registered backend's name to whether it is `available`, and if not the `reason`."""
    return {name: _availability(entry) for name, entry in _registered().items()}


def choose(name: str, device: torch.device) -> tuple[str, Backend]:
    """Return the named backend, or for "auto" the one that ranks highest on the device."""
    registered = _registered()
    if name == "auto":
        name = _best(registered, device)
    if not isinstance(name, str) or name not in registered:
        known = ", ".join(["auto", *registered])
        raise AccelError(f"Unknown backend {name!r}. Choose one of: {known}.")
    availability = _availability(registered[name])
    if not availability.available:
        raise AccelError(f"The {name} backend is not available: {availability.reason}.")
    return name, registered[name].load()()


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


def _best(registered: dict[str, EntryPoint], device: torch.device) -> str:
    ranks, notes = {}, []
    for name, entry in registered.items():
        availability = _availability(entry)
        if not availability.available:
            notes.append(f" {name}: {availability.reason}.")
        elif (rank := entry.load()().rank(device)) is not None:
            ranks[name] = rank
    if not ranks:
        remedy = "".join(notes) or ' Move it with `.to("cpu")`.'
        raise AccelError(f"No installed backend speeds up a model on {device}.{remedy}")
    return max(ranks, key=ranks.__getitem__)
