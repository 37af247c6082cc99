import os

import pytest

pytest.register_assert_rewrite("tests.contract.pairs")


@pytest.fixture(scope="session", autouse=True)
def shared_work_dir(tmp_path_factory):
    """One store for the whole run, so that each kernel is compiled once.

    Set ACCEL_TEST_WORK_DIR to keep it from one run to the next.
    """
    folder = os.environ.get("ACCEL_TEST_WORK_DIR") or tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_WORK_DIR", str(folder))
        yield folder
