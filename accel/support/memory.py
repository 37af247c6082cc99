"""How much more memory this process can take before the system ends it, and taking it quickly."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

GIB, HUGE_PAGE = 2**30, 2 * 2**20
# Asking the system takes longer than a small call does.
ALWAYS_FITS = GIB // 2
_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files of a limit and of its use. Version 2 limits swap alone, and version 1 with memory.
_MEMORY_2 = "memory.max", "memory.current"
_SWAP_2 = "memory.swap.max", "memory.swap.current"
_MEMORY_1 = "memory.limit_in_bytes", "memory.usage_in_bytes"
_BOTH_1 = "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"


def free_bytes(with_swap: bool = True) -> int:
    memory, both = psutil.virtual_memory().available, math.inf
    swap: float = _free_swap() if with_swap else 0
    groups = list(_groups())
    for group in groups:
        cached = _cached_bytes(group)  # Cached files count as use, but give way.
        memory = min(memory, _left(group, *_MEMORY_2) + cached, _left(group, *_MEMORY_1) + cached)
        swap = min(swap, _left(group, *_SWAP_2))
        both = min(both, _left(group, *_BOTH_1) + cached)
    return int(max(min(max(memory, 0) + max(swap, 0) * _may_swap(groups), both), 0))


def _free_swap() -> int:
    # macOS adds swap files as it needs them, so little or none is ever free.
    spare = psutil.disk_usage("/") if platform.system() == "Darwin" else psutil.swap_memory()
    return spare.free


def resident_file_bytes() -> int:
    """This process's pages of mapped files. They count as free, but would have to be read again."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """For a new, dense one. Getting its small pages would take longer than filling them."""
    start = tensor.data_ptr() + -tensor.data_ptr() % HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def _groups() -> Iterator[Path]:
    """A container or a batch job may be limited by its own cgroup, or by any above that."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # Version 2 names none.
            own = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / group for group in (own, *own.parents))


def _left(group: Path, limit: str, use: str) -> float:
    try:
        return int(_read(group / limit)) - int(_read(group / use))
    except ValueError:  # With no limit it is missing, or says "max".
        return math.inf


def _cached_bytes(group: Path) -> int:
    counts = dict(map(str.split, _read(group / "memory.stat").splitlines()))
    names = "active_file", "inactive_file"
    # In version 1, only the totals include the groups below.
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)


def _may_swap(groups: list[Path]) -> bool:
    """In version 1, a limited group whose swappiness is 0 is ended before it swaps."""
    swappiness = next(filter(None, (_read(group / "memory.swappiness") for group in groups)), "")
    limit = min((_left(group, *_MEMORY_1) for group in groups), default=math.inf)
    return swappiness != "0" or limit > psutil.virtual_memory().total


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace").strip()
    return ""
