"""Each workload at toy size, in this process."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from accel.model import calling
from benchmarks.__main__ import parse
from benchmarks.measure import next_step, relative_error
from benchmarks.peers import openvino
from benchmarks.plan import WORKLOADS
from benchmarks.sections.compare import _components


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "picture"])
def test_steps_differ_in_all_but_the_text_and_openvino_follows_them(name, tmp_path):
    plan = parse(["--tiny", "--workloads", name, "--work-dir", str(tmp_path)])
    (load,) = _components(plan).values()
    (plain, example), (peer, _) = load(), load()
    openvino.contender("f32")["prepare"](peer)
    steps = [next_step(example, number) for number in (1, 2)]
    assert steps[0] and "encoder_hidden_states" not in steps[0]
    for key in steps[0]:
        assert not torch.equal(steps[0][key], steps[1][key])
    for step in steps:
        result, expected = (tree_leaves(calling.run(m, example | step))[0] for m in (peer, plain))
        assert relative_error(result, expected) < 1e-4


def test_openvinos_int8_is_coarser_than_its_floats_but_close(tmp_path):
    plan = parse(["--tiny", "--workloads", "vit", "--work-dir", str(tmp_path)])
    (load,) = _components(plan).values()
    (plain, example), errors = load(), []
    for contender in (openvino.contender(openvino.PRECISIONS[0]), openvino.quantised()):
        peer = contender["prepare"](load()[0])
        errors.append(relative_error(*(calling.run(m, example)[0] for m in (peer, plain))))
    assert errors[0] < errors[1] < 0.2
