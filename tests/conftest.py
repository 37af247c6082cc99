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


@pytest.fixture(autouse=True)
def strict_means_whole(request, monkeypatch):
    """Regions pass `strict`, and would hide a capture that has stopped working."""
    from accel.dispatch.regions import Regions

    def may_serve(regions, arguments, real=Regions.may_serve):
        return not regions._config.strict and real(regions, arguments)

    if not request.node.get_closest_marker("regions"):
        monkeypatch.setattr(Regions, "may_serve", may_serve)


@pytest.fixture
def undivided(monkeypatch):
    """What is not compiled whole runs eagerly, for tests of why a call is refused."""
    monkeypatch.setattr("accel.dispatch.regions.Regions.may_serve", lambda *_: False)


@pytest.fixture
def causal_with_a_mask():
    import torch

    x = torch.ones(1, 1, 2, 2)
    try:
        torch.nn.functional.scaled_dot_product_attention(x, x, x, x, is_causal=True)
    except RuntimeError:
        pytest.skip("this PyTorch takes a mask or `is_causal`, and not both")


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
