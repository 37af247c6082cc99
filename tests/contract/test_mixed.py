"""precision="mixed": int8 in the layers that tolerate it, within the limit of "auto"."""

import copy
import json

import pytest
import torch
from torch import nn

import accel
from accel.dispatch import admission, check, selection
from accel.errors import UnsupportedError
from accel.protocol import LossyLayer
from tests import models
from tests.contract.conftest import AVAILABLE
from tests.contract.pairs import distance

needs_tvm = pytest.mark.skipif("tvm" not in AVAILABLE, reason="needs TVM")
WIDTH, LIMIT = 128, check.TOLERANCES["auto"]


class Branches(nn.Module):
    """Each layer adds its result to the stream, times its gain."""

    def __init__(self, *gains: float) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in gains)
        for layer, gain in zip(self.layers, gains, strict=True):
            nn.init.normal_(layer.weight, std=gain / WIDTH**0.5)
        self.eval().requires_grad_(False)

    def forward(self, x, y):
        for layer in self.layers:
            y = y + layer(x := x.roll(1, 0))
        return y


def rows(seed, scale=1.0):
    return torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(seed)) * scale


def run(fast, plain, *inputs):
    assert distance(fast(*inputs), plain(*inputs)) < LIMIT
    record = accel.report(fast)["model"]
    if record.library_share:
        pytest.skip("the kernel templates need AVX2")
    assert (record.precision, record.eager_calls) == ("mixed", 0)
    return record


def mixed(plain, work_dir, backend="tvm"):
    return accel.compile(
        copy.deepcopy(plain), backend, precision="mixed", work_dir=work_dir, strict=True
    )


@pytest.fixture
def checks(monkeypatch):
    made, reference = [], check.reference
    monkeypatch.setattr(check, "reference", lambda call: made.append(call) or reference(call))
    return made


@needs_tvm
def test_only_the_layer_that_cannot_bear_int8_loses_it(tmp_path, checks):
    plain = Branches(0.3, 0.3, 5, 0.3)
    for _ in range(2):  # The second model finds the choice in the work folder.
        fast = mixed(plain, tmp_path)
        for seed in (0, 2):
            record = run(fast, plain, rows(seed), rows(seed + 1))
        assert record.moved == {"layers.2": "int16"} and len(record.lossy) == 3
        assert record.error > 5e-4 and len(checks) == 1


@needs_tvm
def test_a_call_with_more_noise_is_checked_though_its_inputs_look_alike(tmp_path, checks):
    plain = Branches(1)
    fast = mixed(plain, tmp_path)
    assert run(fast, plain, rows(0), rows(1, 4)).lossy == ["layers.0"]
    # The stream now cancels most of the branch, though too little for the layer's own bound.
    run(fast, plain, rows(2), rows(3, 4))
    cancelling = rows(3, 0.6) - plain(rows(2), torch.zeros(1))
    assert len(checks) == 1
    assert run(fast, plain, rows(2), cancelling).moved == {"layers.0": "int16"}


@needs_tvm
def test_a_noisier_call_with_no_memory_for_its_check_loses_int8(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise UnsupportedError("there is too little free memory")

    plain = Branches(1)
    fast = mixed(plain, tmp_path)
    run(fast, plain, rows(0), rows(1, 3))
    monkeypatch.setattr(admission, "require_to_check", refuse)
    assert run(fast, plain, rows(2), rows(3, 3)).lossy
    assert not run(fast, plain, rows(2), rows(3, 0.6) - plain(rows(2), torch.zeros(1))).lossy


class Magnified(Branches):
    def __init__(self, after) -> None:
        super().__init__(1)
        self.after = after

    def forward(self, x, y):
        return self.after(super().forward(x, y))


@needs_tvm
@pytest.mark.parametrize("after", ["softmax", "difference", "norm"])
def test_a_call_whose_noise_is_magnified_later_is_checked(tmp_path, checks, after):
    from accel_backends.tvm.host import host_features

    def alike(seed, scale):
        return rows(seed, scale)[:20].repeat(2, 1) + rows(seed + 1, scale * 0.3)

    def centred(x):
        return nn.functional.layer_norm(x, (WIDTH,))

    easy = rows(0), rows(1, 2)
    function, easy, hard = {
        "softmax": (lambda x: x.softmax(1), (rows(0, 0.4), rows(1, 0.4)), (rows(2, 3), rows(3, 3))),
        "difference": (lambda x: x[:20] - x[20:], easy, (alike(2, 1), alike(4, 2))),
        "norm": (centred, easy, (rows(2), rows(3, 0.2) + 2)),
    }[after]
    plain = Magnified(function)
    is_coarse = not host_features() & {"avx512vnni", "avxvnni"}  # int8 has twice the noise.
    if after == "norm":  # The layer adds the offset, so the inputs look alike.
        plain.layers[0].weight += 0.1 if is_coarse else 0.25
        flat = rows(0) - rows(0).mean(1, keepdim=True)
        easy, hard = (flat, rows(1, 5)), (rows(2) + 0.25 * is_coarse, rows(3, 1.5))
    elif is_coarse:
        plain.layers[0].weight /= 2
    fast = mixed(plain, tmp_path)
    assert run(fast, plain, *easy).lossy
    run(fast, plain, *hard)
    assert len(checks) == 2


@needs_tvm
def test_outliers_do_not_cost_a_layer_its_int8(tmp_path):
    plain, x = Branches(0.01), rows(0)
    x[:, 7] *= 100
    record = run(mixed(plain, tmp_path), plain, x, rows(1, 0.3))
    assert record.lossy == ["layers.0"] and not record.moved


@needs_tvm
def test_tuning_chooses_on_all_examples_and_keeps_the_choice(tmp_path, monkeypatch):
    pytest.importorskip("xgboost")
    plain = Branches(0.3, 0.3, 5, 0.3)
    examples = [dict(x=rows(0), y=rows(1, 100)), dict(x=rows(2), y=rows(3))]
    summary = accel.tune(plain, example=examples, precision="mixed", trials=1, work_dir=tmp_path)
    assert "keeps 3 of 4 products lossy" in repr(summary)
    (path,) = (tmp_path / "tuning" / "layers").iterdir()
    assert json.loads(path.read_bytes())["moves"] == {"layers.2": "int16"}
    monkeypatch.delattr(selection, "Trials")
    for example in examples:
        assert len(run(mixed(plain, tmp_path), plain, *example.values()).lossy) == 3
    other = Branches(0.3, 0.3, 4, 0.3)
    assert not run(mixed(other, tmp_path), other, *examples[0].values()).moved
    path.write_text("{")
    assert not run(mixed(plain, tmp_path), plain, *examples[0].values()).moved


@needs_tvm
def test_a_language_model(tmp_path):
    pytest.importorskip("xgboost")
    sizes = dict(hidden_size=WIDTH, intermediate_size=WIDTH, head_dim=32, initializer_range=0.03)
    plain, prompt = models.language_model(**sizes), torch.arange(3, 12)[None]
    plain.model.layers[1].mlp.down_proj.weight.data *= 0.01  # So this block can bear int8.
    settings = dict(input_ids=prompt, max_new_tokens=3)
    summary = accel.tune(plain, example=settings, precision="mixed", trials=1, work_dir=tmp_path)
    assert len({task.name.rpartition(", ")[2] for task in summary.tasks}) > 1
    assert any(task.name.endswith(", 1 rows") for task in summary.tasks)
    fast = mixed(plain, tmp_path)
    output = fast.generate(**settings, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        expected = plain(output.sequences).logits[0, prompt.shape[1] - 1 : -1]
    assert distance(torch.cat(output.logits), expected) < LIMIT
    assert accel.report(fast)["model"].lossy


def test_a_backend_without_lossy_layers_takes_it_as_auto(tmp_path):
    plain = Branches(1)
    record = run(mixed(plain, tmp_path, "eager"), plain, rows(0), rows(1))
    assert record.error == 0 and not record.lossy


def test_the_choice_leaves_every_call_its_room():
    layers = {
        name: LossyLayer({name: "int16"}, saving) for name, saving in dict(a=1, b=1, c=9).items()
    }
    calls = [selection.Errors(dict(a=1, b=4, c=4), 6), selection.Errors(dict(a=5, b=1, c=2), 6)]
    assert selection.most_within(layers, calls[:1]) == ["c", "a"]
    assert selection.most_within(layers, calls) == ["c"]
