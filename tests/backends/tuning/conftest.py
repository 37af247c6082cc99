import shutil
from pathlib import Path
from typing import Any

import pytest
from accel_backends.tvm.cpu.isa import best_instruction_set
from accel_backends.tvm.host import host_features

from tests.backends.tuning import jobs


@pytest.fixture(scope="session")
def templates() -> None:
    if best_instruction_set(host_features()) is None:
        pytest.skip("the kernel templates need AVX2")


@pytest.fixture(scope="session")
def finished(templates: None, tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Any]:
    """One real job's work folder and summary."""
    folder = tmp_path_factory.mktemp("tuned")
    return folder, jobs.tune(folder, trials=12, trials_per_task=8, trials_per_round=4)


@pytest.fixture
def tuned(finished: tuple[Path, Any], tmp_path: Path) -> Path:
    """A copy of that work folder."""
    return shutil.copytree(finished[0], tmp_path / "work")


@pytest.fixture
def untuned(tuned: Path) -> Path:
    """A work folder with the model's kernels and no records."""
    shutil.rmtree(tuned / "tuning")
    return tuned
