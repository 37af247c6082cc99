from collections.abc import Iterator

import pytest
import torch
from accel_backends.tvm.cuda import compiler
from accel_backends.tvm.cuda.nvcc import find_nvcc
from accel_backends.tvm.cuda.runtime import driver
from accel_backends.tvm.cuda.runtime.bare_device import BareDevice

from tests.backends.cuda.simulator.driver import Driver
from tests.backends.tvm.harness import Harness


@pytest.fixture(autouse=True)
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def nvcc() -> str:
    return find_nvcc() or pytest.skip("building for a GPU needs nvcc")


@pytest.fixture(scope="session")
def planner(tmp_path_factory: pytest.TempPathFactory, shared_work_dir) -> Harness:
    """One kernel cache serves the whole run."""
    return Harness(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def no_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    try:
        driver.library()
    except driver.DriverError:
        return
    pytest.skip("this machine has NVIDIA's driver")


@pytest.fixture
def plug_in(monkeypatch: pytest.MonkeyPatch) -> Iterator:
    """A function that gives this machine a simulated GPU, and a PyTorch that cannot see it."""
    gpus = []

    def plug(capability: int = 86) -> Driver:
        gpus.append(gpu := Driver(capability))
        monkeypatch.setattr(driver, "library", lambda: gpu.library)
        monkeypatch.setattr(compiler, "open_device", BareDevice)
        driver.context.cache_clear()
        return gpu

    yield plug
    driver.context.cache_clear()
    for gpu in gpus:
        if gpu.faults:
            raise gpu.faults[0]


@pytest.fixture
def gpu(plug_in, nvcc: str) -> Driver:
    return plug_in()
