"""Free memory in containers, on a host with 5,000 bytes available and 2,000 of swap free."""

from types import SimpleNamespace

import psutil
import pytest

from accel.support import memory

# Each has 100 bytes left, and 200 of cached files. This one is limited from above.
VERSION_2 = {
    "self": "0::/pod/job",
    "pod/job/memory.max": "max",
    "pod/memory.max": 1000,
    "pod/memory.current": 900,
    "pod/memory.stat": "anon 700\nactive_file 150\ninactive_file 50",
    "pod/memory.swap.current": 30,
    "pod/job/memory.swap.current": 10,
}
# This one is mounted at its own group.
VERSION_1 = {
    "self": "4:memory:/docker/job\n0::/",
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 900,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
    "memory/memory.memsw.usage_in_bytes": 930,
}
UNLIMITED = 9223372036854771712
CONTAINERS = {
    "none": ({}, 7000),
    "2, any swap": (VERSION_2 | {"pod/memory.swap.max": "max"}, 2300),
    "2, more swap than the host's": (VERSION_2 | {"pod/memory.swap.max": 9000}, 2300),
    "2, some swap": (VERSION_2 | {"pod/memory.swap.max": 100}, 370),
    "2, no swap": (VERSION_2 | {"pod/memory.swap.max": 0}, 300),
    "2, swap limited in another group": (VERSION_2 | {"pod/job/memory.swap.max": 50}, 340),
    "2, only swap limited": (VERSION_2 | {"pod/memory.max": "max", "pod/memory.swap.max": 0}, 5000),
    "1, swap not counted": (VERSION_1, 2300),
    "1, any swap": (VERSION_1 | {"memory/memory.memsw.limit_in_bytes": UNLIMITED}, 2300),
    "1, some swap": (VERSION_1 | {"memory/memory.memsw.limit_in_bytes": 1100}, 370),
    "1, no swap": (VERSION_1 | {"memory/memory.memsw.limit_in_bytes": 1000}, 270),
    "1, never swaps": (VERSION_1 | {"memory/memory.swappiness": 0}, 300),
    "1, swaps as the host does": (
        VERSION_1 | {"memory/memory.swappiness": 0, "memory/memory.limit_in_bytes": UNLIMITED},
        7000,
    ),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=2000))
    host = SimpleNamespace(available=5000, total=8000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)

    def enter(container):
        for name, text in container.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize(("container", "free"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limits_and_use_count_but_not_its_cached_files(enter, container, free):
    enter(container)
    assert memory.free_bytes() == free


@pytest.mark.parametrize("container", [VERSION_1, VERSION_2])
def test_swap_can_be_left_out(enter, container):
    enter(container)
    assert memory.free_bytes(with_swap=False) == 300
