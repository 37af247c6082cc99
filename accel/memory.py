"""How much more memory this process can take before the system ends it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

GIB = 2**30
# Asking the system takes longer than a small call does.
ALWAYS_FITS = GIB // 2
_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for cgroup versions 2 and 1: the limit, the use, and how the totals are prefixed.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes() -> int:
    free = min([psutil.virtual_memory().available, *_free_in_groups()])
    return max(free, 0) + psutil.swap_memory().free


def _free_in_groups() -> Iterator[int]:
    """A container or a batch job may be limited by its own cgroup, or by any above that."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text(encoding="utf-8", errors="replace").splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _FILES:
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    # With no limit it is missing, or says "max".
                    with contextlib.suppress(OSError, ValueError):
                        yield _free_in(_GROUPS / controller / group, *_FILES[controller])


def _free_in(group: Path, limit: str, use: str, prefix: str) -> int:
    free = int((group / limit).read_bytes()) - int((group / use).read_bytes())
    with contextlib.suppress(OSError):  # Cached files count as use, but give way.
        counts = dict(map(str.split, (group / "memory.stat").read_text("ascii").splitlines()))
        free += sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return free
