import pytest

import accel
from accel import machine
from tests import models
from tests.contract.pairs import DOCUMENTED, IN_REGIONS, Pair, denoise, draw

AVAILABLE = [name for name, state in accel.backends().items() if state.available]
# The whole suite on these takes longer than CI has. `make test-contract` runs it.
SAMPLED = ("inductor", "ipex")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "row(text): the row of docs/supported.md that this keeps true"
    )
    config.addinivalue_line("markers", "representative: always run, on every backend")


def pytest_itemcollected(item):
    if (marker := item.get_closest_marker("row")) and marker.args[0] in IN_REGIONS:
        item.add_marker(pytest.mark.regions)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or AVAILABLE
        is_marked = metafunc.definition.get_closest_marker("representative")
        if not (is_marked or metafunc.config.getoption("whole_contract")):
            names = [name for name in names if name not in SAMPLED]
        metafunc.parametrize("backend", names)


@pytest.fixture(autouse=True)
def same_default_on_every_processor(request, monkeypatch):
    """bf16's rounding is as large as `TOLERANCE`, so tests/backends/shared judges it instead."""
    if "backend" in request.fixturenames and request.getfixturevalue("backend") in SAMPLED:
        monkeypatch.setattr(machine, "has_bf16", lambda: False)


@pytest.fixture
def pair(request, backend):
    """Make pairs that are strict if the docs say "compiled", and assert that compiled code ran.

    It must have run in the precision that was asked for, and with no layer moved. Broken kernels
    would otherwise pass, since the check and the error bound replace them with fp32 ones.
    """
    marker = request.node.get_closest_marker("row")
    strict = marker is None or DOCUMENTED[marker.args[0]] == "compiled"
    made = []

    def make(model, run, **settings):
        made.append(Pair(model, run, backend, **{"strict": strict} | settings))
        return made[-1]

    yield make
    for each in made:
        if records := accel.report(each.fast):
            assert each.count("compiled_calls") > 0
            assert (each.count("eager_calls") == 0) == strict
            for name, record in records.items():
                assert record.precision == each.stepped_up.get(name, each.precision), name
                assert len(record.moved) <= each.most_moved, name


@pytest.fixture
def pipes(pair):
    """Stable Diffusion, after one call."""
    made = pair(models.stable_diffusion, draw)
    made.agree()
    return made


@pytest.fixture
def unets(pair):
    """Its UNet alone, after one call."""
    made = pair(models.unet, denoise)
    made.agree()
    return made
