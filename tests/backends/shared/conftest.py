import pytest

import accel


@pytest.fixture
def backend():
    """Each environment tests the shared passes through the backend that it is made for."""
    return "ipex" if accel.backends()["ipex"].available else "inductor"
