"""The check's own forms of large layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from accel.dispatch import lean_operators
from accel.dispatch.lean_operators import LeanOperators


@pytest.fixture(autouse=True, scope="module")
def every_layer_is_large():
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for name in ("STRIP_BYTES", "FRESH_BYTES", "LEAST_PRODUCTS"):
            patch.setattr(lean_operators, name, 1)
        yield


def agrees(layer, x):
    with LeanOperators():
        result = layer(x)
    torch.testing.assert_close(result, expected := layer(x), atol=1e-5, rtol=1e-5)
    assert result.stride() == expected.stride()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_convolutions_in_strips(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    def each_axis(*values):
        return tuple(pick(*values) for _ in range(axes))

    axes, groups = pick(2, 3), pick(1, 2)
    layer = (nn.Conv2d if axes == 2 else nn.Conv3d)(
        *(pick(1, 2) * groups, pick(1, 3) * groups, each_axis(1, 2, 3, 4), each_axis(1, 2, 3)),
        *(each_axis(0, 1, 2, 5), each_axis(1, 2), groups, pick(True, False)),
        padding_mode=pick("zeros", "replicate"),
    )
    x = torch.randn(pick(1, 2), layer.in_channels, *[8] * (axes - 2), pick(7, 30, 61), pick(7, 12))
    layout = torch.channels_last if axes == 2 else torch.channels_last_3d
    x = pick(x, x.to(memory_format=layout), x.mT.contiguous().mT, x[0])
    agrees(layer.to(memory_format=layout) if pick(True, False) else layer, x)


@pytest.mark.parametrize("bias", [True, False])
def test_large_weights_go_some_channels_at_a_time(bias, monkeypatch):
    monkeypatch.setattr(lean_operators, "STRIP_BYTES", 1000)
    layer, x = nn.Conv2d(16, 23, 3, bias=bias), torch.randn(2, 16, 4, 5)
    agrees(layer, x)
    agrees(layer, x.to(memory_format=torch.channels_last))


def test_a_large_picture_is_never_convolved_whole():
    with torch.profiler.profile(record_shapes=True) as profile, LeanOperators():
        nn.Conv2d(4, 4, 3, padding=1)(torch.randn(1, 4, 64, 64))
    heights = [x.input_shapes[0][2] for x in profile.events() if x.name == "aten::conv2d"]
    assert heights and max(heights) < 8


@pytest.mark.parametrize("shape", [(9, 20), (2, 9, 20), (20,), (0, 20), (2, 3, 1, 20)])
@pytest.mark.parametrize("bias", [True, False])
def test_dense_layers(shape, bias):
    layer, x = nn.Linear(20, 7, bias), torch.randn(shape)
    agrees(layer, x)
    agrees(lambda x: functional.linear(x, layer.weight.T.contiguous().T, torch.tensor(2.0)), x)
    agrees(layer.double(), x.double())


def test_a_wrong_call_fails_as_it_does_eagerly():
    with LeanOperators(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        nn.Linear(20, 7)(torch.randn(9, 21))
    with LeanOperators(), pytest.raises(RuntimeError, match="to have 4 channels"):
        nn.Conv2d(4, 4, 3)(torch.randn(1, 3, 64, 64))
