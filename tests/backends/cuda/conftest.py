import ctypes
from collections.abc import Callable, Iterator

import pytest
import torch
from accel_backends.tvm.cuda import nvrtc
from accel_backends.tvm.cuda.runtime import driver, loader
from accel_backends.tvm.cuda.runtime.bare_device import BareDevice

from tests.backends.cuda.simulator import stub
from tests.backends.cuda.simulator.devices import SharedDevice
from tests.backends.cuda.simulator.driver import Driver, install
from tests.backends.tvm.harness import Harness


@pytest.fixture(autouse=True)
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="session")
def can_build() -> None:
    if not nvrtc.version():
        pytest.skip("building for a GPU needs NVRTC")


@pytest.fixture(scope="session")
def planner(tmp_path_factory: pytest.TempPathFactory, shared_work_dir) -> Harness:
    """One kernel cache serves the whole run."""
    return Harness(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def no_gpu(can_build, tmp_path_factory: pytest.TempPathFactory) -> None:
    """The simulated driver, which a process cannot unload, with nothing plugged in."""
    try:
        ctypes.CDLL(stub.NAME)
    except OSError:
        install(stub.write(tmp_path_factory.mktemp("driver")))
    else:
        pytest.skip("this machine has NVIDIA's driver")


@pytest.fixture
def plug_in(no_gpu, monkeypatch: pytest.MonkeyPatch) -> Iterator:
    """A function that gives this machine a simulated GPU, and a PyTorch that cannot see it."""
    gpus = []

    def plug(*description: int) -> Driver:
        gpus.append(gpu := Driver(*description))
        monkeypatch.setattr(Driver, "current", gpu)
        monkeypatch.setattr(loader, "open_device", BareDevice)
        driver.context.cache_clear()
        return gpu

    yield plug
    driver.context.cache_clear()
    for gpu in gpus:
        if gpu.faults:
            raise gpu.faults[0]


@pytest.fixture
def gpu(plug_in) -> Driver:
    return plug_in()


@pytest.fixture
def share_memory(monkeypatch: pytest.MonkeyPatch) -> Callable[[], None]:
    """A function that lets PyTorch see the simulated GPU's memory."""
    return lambda: monkeypatch.setattr(
        loader, "open_device", lambda _: SharedDevice(Driver.current)
    )
