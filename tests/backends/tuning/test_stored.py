"""Builds still find and use records that the first release wrote, with made-up times.

Never edit `stored/`.
"""

from pathlib import Path

import pytest
import torch
from accel_backends.tvm import TvmBackend, records

from accel.protocol import Settings
from tests.backends.tvm.harness import BuildContext, capture
from tests.backends.tvm.models import Block, picture

STORED = Path(__file__).parent / "stored"


@pytest.mark.filterwarnings("error:accel")
@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("llvm -mcpu=haswell", "haswell-avx2"),
        ("nvidia/geforce-rtx-3070", "cuda-sm_86"),
        ("cuda", "cuda-any"),
    ],
)
def test_every_stored_record_is_used(target, name):
    def planned(tuning_dir):
        settings = Settings(target, torch.device("cpu"), "auto", {}, tuning_dir)
        compiler = TvmBackend().compiler(settings)
        return getattr(compiler, "compiler", compiler).plan(context)

    context = BuildContext(capture(Block(32), [picture()])[0], None)
    verdicts, skipped = records.read(STORED, name, records.VERDICTS)
    plan, state = planned(STORED)
    assert verdicts and not skipped
    chosen = {site.task: state.tuned(site) for site in state.sites}
    assert chosen == {record.task: record.choice for record in verdicts}
    assert plan.steps != planned(None)[0].steps
