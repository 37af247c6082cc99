import os

import pytest

# Tests run in two processes, and threads that spin while they wait would starve the other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite("tests.contract.pairs")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="run the contract suite on this backend alone; it must be available",
    )
    parser.addoption(
        "--whole-contract",
        action="store_true",
        help="on inductor and ipex too, run more than the tests marked `representative`",
    )


@pytest.fixture
def undivided(monkeypatch):
    """What is not compiled whole runs eagerly, for tests of why a call is refused."""
    monkeypatch.setattr("accel.dispatch.regions.Regions.may_serve", lambda *_: False)


@pytest.fixture(scope="session", autouse=True)
def shared_work_dir(tmp_path_factory):
    """One store for the whole run, so that each kernel is compiled once.

    Set ACCEL_TEST_WORK_DIR to keep it from one run to the next.
    """
    base = tmp_path_factory.getbasetemp()
    whole_run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("ACCEL_TEST_WORK_DIR") or whole_run / "work"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_WORK_DIR", str(folder))
        yield folder
