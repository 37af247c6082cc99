"""oneDNN's bf16 takes the kinds of layer that it is timed faster on, and stays under the check."""

import pytest
import torch
from accel_backends.tvm.cpu import library_race
from diffusers.models.attention import FeedForward
from torch import nn
from torch.nn import functional

import accel
from accel import machine
from tests.backends.tvm.harness import Harness, Lambda, eager, error, side_by_side

pytestmark = pytest.mark.skipif(not machine.has_bf16(), reason="needs a processor with bf16")
KINDS = frozenset({"dense", "3x3", "window", "attention"})


def force(monkeypatch: pytest.MonkeyPatch, kinds: frozenset[str]) -> None:
    monkeypatch.setattr(library_race, "winners", lambda *_: kinds)


def test_each_kind(harness: Harness, monkeypatch: pytest.MonkeyPatch) -> None:
    force(monkeypatch, KINDS)
    layers = [
        nn.Sequential(nn.LayerNorm(131), FeedForward(131, mult=1)),
        nn.Sequential(nn.Conv2d(32, 128, 3, padding=1), nn.SiLU()),
        nn.Conv2d(32, 130, (3, 2), 2, (2, 0), dilation=(2, 1)),
        Lambda(lambda x: functional.scaled_dot_product_attention(x, x.flip(2) + 50, x)),
    ]
    inputs = [torch.randn(size) for size in ((2, 35, 131), *[(2, 32, 9, 11)] * 2, (1, 2, 260, 8))]
    built = harness.build(module := side_by_side(layers), *inputs, precision="auto")
    for actual, expected in zip(built(*inputs), eager(module, *inputs), strict=True):
        assert 1e-3 < error(actual, expected) < 8e-3
    assert built.steps.count("onednn_layer") == 4 and "onednn_attention" in built.steps
    assert built.program.library_share == 1 and not built.moved
    for weight in built.weights.values():
        weight.tensor.data.mul_(2)
        weight.version += 1
    built.weights = dict(built.weights)
    assert error(built(*inputs)[1], eager(module, *inputs)[1]) < 8e-3


def test_what_stays_with_our_kernels(harness: Harness, monkeypatch: pytest.MonkeyPatch) -> None:
    force(monkeypatch, KINDS - {"3x3"})
    uneven = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(32, 128, 3, 2))
    layers = [nn.Linear(128, 128), nn.Linear(128, 8), nn.Conv2d(32, 128, 3), uneven]
    inputs = [torch.randn(size) for size in ((3, 128), (50, 128), *[(1, 32, 12, 12)] * 2)]
    assert not harness.check(side_by_side(layers), *inputs, precision="auto").program.library_share
    assert not harness.check(layers[0], torch.randn(50, 128)).program.library_share


@torch.no_grad()
def test_layers_return_to_ours_until_the_check_passes(monkeypatch, tmp_path) -> None:
    force(monkeypatch, KINDS)
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(128, 128, False) for _ in range(16))), torch.randn(64, 128)
    expected = model.eval()(x)
    assert error(accel.compile(model, "tvm", work_dir=tmp_path, strict=True)(x), expected) < 1e-2
    record = accel.report(model)["model"]
    assert record.precision == "auto" and set(record.moved.values()) == {"int16"}
    assert 0 < len(record.lossy) == 16 - len(record.moved)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dense", "attention"])
def test_a_harder_input_after_an_easy_one(monkeypatch, tmp_path, kind) -> None:
    force(monkeypatch, frozenset({kind}))
    torch.manual_seed(0)
    if kind == "dense":  # The residual cancels the product.
        model = Lambda(lambda layer, x, y: y + layer(x), layer := nn.Linear(128, 128))
        easy = x, y = torch.randn(2, 40, 128).unbind()
        hard = x, y / 16 - layer(x)
    else:  # The softmax becomes sharp.
        model = Lambda(functional.scaled_dot_product_attention)
        easy = q, k, v = torch.randn(3, 1, 2, 260, 8).unbind()
        hard = q * 8, k * 8, v
    expected = [model.eval()(*inputs) for inputs in (easy, hard)]
    accel.compile(model, "tvm", work_dir=tmp_path, strict=True)
    assert error(model(*easy), expected[0]) < 1e-2 and accel.report(model)["model"].lossy
    assert error(model(*hard), expected[1]) < 1e-2 and not accel.report(model)["model"].lossy


def test_noise_does_not_hand_a_layer_to_a_slower_library() -> None:
    assert not library_race.wins([9, 9, 9, 1.0, 9], [1.5] * 5)
    assert not library_race.wins([1.0] * 5, [0.95] * 5)
    assert library_race.wins([1.0, 1.1, 1.2], [0.3, 0.3, 9])


def test_the_winners_are_timed_once_and_stored(tmp_path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Our builds are held up, as a matrix unit would leave them behind."""
    in_turns, races = library_race._in_turns, []

    def held_up(runs):
        races.append(times := in_turns(runs))
        return [[seconds + 10 * (len(races) != 2) for seconds in times[0]], [*times[1]]]

    monkeypatch.setattr(library_race, "_in_turns", held_up)
    monkeypatch.setattr(library_race, "ROUNDS", 1)
    monkeypatch.setattr(library_race, "wins", lambda ours, theirs: min(ours) > 10)
    layers, inputs = [nn.Linear(128, 128), nn.Conv2d(32, 128, 3)], [(50, 128), (1, 32, 12, 12)]
    for _ in range(2):
        monkeypatch.setattr(library_race, "_measured", {})  # As in a new process.
        built = Harness(tmp_path).build(
            side_by_side(layers), *map(torch.randn, inputs), precision="auto"
        )
        assert len(races) == 1 + len(KINDS)
        assert "Gemm" in built.steps and built.steps.count("onednn_layer") == 1
