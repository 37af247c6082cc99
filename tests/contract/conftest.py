import pytest

import accel
from tests import models
from tests.contract.pairs import DOCUMENTED, Pair, denoise, draw


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "row(text): the row of docs/supported.md that this keeps true"
    )


@pytest.fixture(params=[name for name, state in accel.backends().items() if state.available])
def backend(request):
    return request.param


@pytest.fixture
def pair(request, backend):
    """Make pairs that are strict if the docs say "compiled", and assert that compiled code ran."""
    marker = request.node.get_closest_marker("row")
    strict = marker is None or DOCUMENTED[marker.args[0]] == "compiled"
    made = []

    def make(model, run, **settings):
        made.append(Pair(model, run, backend, **{"strict": strict} | settings))
        return made[-1]

    yield make
    for each in made:
        if accel.report(each.fast):
            assert each.count("compiled_calls") > 0
            assert (each.count("eager_calls") == 0) == strict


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
