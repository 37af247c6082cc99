"""Each converter against eager, and what it leaves to PyTorch."""

from collections.abc import Callable

import pytest
import torch
from accel_backends.tvm.graph.converters import CONVERTERS
from torch import nn
from torch.nn import functional as f

from accel.errors import UnsupportedError
from tests.backends.tvm.harness import NO_TEMPLATES, Harness, Lambda, capture, eager, error

aten = torch.ops.aten
sdpa = f.scaled_dot_product_attention

# Functions of a (6, 6) weight and a (2, 6, 4, 6) input.
CONVERTED: dict[str, Callable] = {
    "copies": lambda w, x: [
        aten.alias(x),
        x.clone(),
        x.mT.contiguous(),
        x.detach(),
        x + aten.lift_fresh_copy(w[0]),
        f.dropout(x, 0.5, training=False),
    ],
    "casts": lambda w, x: [
        (x * 9).to(torch.int32),
        aten._to_copy(x, dtype=torch.float64),
        x.to(torch.bool).type_as(x),
    ],
    "reshapes": lambda w, x: [
        x.view(12, -1),
        x.mT.reshape(3, -1),
        aten._unsafe_view(x, [48, 6]),
        x.flatten(1, 2).unflatten(1, (3, 8)),
        x.unsqueeze(-2).squeeze(3),
        x[0, 0, 0, :1].squeeze() * 2,
    ],
    "expansions": lambda w, x: [x[:, :1].expand(3, 2, 5, -1, -1) + 1, w[0].expand_as(x) * x],
    "permutations": lambda w, x: [x.permute(-1, 0, 2, 1), x.transpose(-1, 1), x[0, 0].t()],
    "moved axes": lambda w, x: [x.movedim(1, -1) + 1, x.movedim((0, 3), (2, 1))],
    "slices": lambda w, x: [x[:, -4:-1], x[..., 2:99] * 2, x[-1], x[:, :, 2], x[:, 1:, :3, -2]],
    "splits": lambda w, x: [*x.chunk(4, 1), *x.split(4, -1), *x.split([1, 3], 2), *x.unbind(0)],
    "concatenations": lambda w, x: [
        torch.cat([x]),
        torch.cat([x[:, :0], x, w[0, :0]], 1),
        torch.cat([x, x * 2, x], 1),
        torch.cat([y := x + 1, y, x.to(torch.int64)], -1),
        torch.cat([w, x[0, 0]]),
        torch.concat([y[:1] * 3, y[1:] * 4, y[:1]], 2),
        torch.concatenate([x, y], dim=-3),
        torch.stack([x, y], -2),
    ],
    "repeats": lambda w, x: [
        x[:, :, :1].repeat(1, 1, 2, 1),
        x.repeat(1, 3, 1, 1),
        x.repeat(1, 1, 1, 1),
    ],
    "swapped pairs": lambda w, x: x.unflatten(-1, (3, 2)).flip(-1) * 2,
    "arithmetic": lambda w, x: [x + 2, x - w[0], x * x, x / 3, w[:4] / x, x.to(torch.int32) / 2],
    "squares": lambda w, x: [x**2, (x + 1).pow(2.0) * w[0], (x * 9).long() ** 2.0],
    "activations": lambda w, x: [
        x.sigmoid(),
        f.silu(x),
        f.gelu(x),
        f.gelu(x, approximate="tanh"),
        f.relu(x),
        x.sin(),
    ],
    "products": lambda w, x: [
        f.linear(x, w),
        f.linear(x[0, 0, 0], w, w[0]),
        torch.addmm(w[1], x[0, 0], w),
        x @ w[:, :5],
        x[0, 0].mm(w.t()),
        torch.addmm(x[1, 1], x[0, 0], w),
        f.linear(w, x[0, 0]),
    ],
    "convolutions": lambda w, x: [
        f.conv2d(x, w.view(1, 6, 2, 3), w[0, :1], (2, 1), (1, 0)),
        f.conv2d(x, w.view(6, 6, 1, 1), stride=[2]),
        f.conv2d(x, x[:, :, :2, :2], padding=1, dilation=2),
        f.conv2d(f.pad(x, (0, 1, 0, 1)), w.view(1, 6, 3, 2), stride=2),
        f.conv2d(f.pad(x, (0, 2, 0, 0)), w.view(6, 6, 1, 1)),
        f.conv2d(x, w.view(2, 6, 3, 1), padding="same"),
        f.conv1d(x[..., 0], w.view(3, 6, 2), padding="valid"),
        f.conv3d(x.view(2, 6, 2, 2, 6), w.view(1, 6, 2, 1, 3), padding=1),
        aten.convolution(x[..., 0], w.view(3, 6, 2), None, [2], [1], [1], False, [0], 1),
    ],
    "transposed convolutions": lambda w, x: [
        f.conv_transpose1d(x[..., 0], w.view(6, 2, 3), w[0, :2], 2),
        f.conv_transpose2d(x, w.view(6, 1, 2, 3), None, 2, 1, 1),
        f.conv_transpose3d(x.view(2, 6, 2, 2, 6), w.view(6, 1, 3, 1, 2), stride=2),
        aten.convolution(x[..., 0], w.view(6, 2, 3), None, [3], [1], [1], True, [2], 1),
    ],
    "norms": lambda w, x: [
        f.group_norm(x, 2),
        f.group_norm(x.flatten(2), 3, w[0], w[1], eps=0.1),
        f.group_norm(x, 3, x[0, 0, 0], x[0, 0, 1]),
        f.layer_norm(x, (6,)),
        f.layer_norm(x[0, 0, 0], (6,), w[0], w[1]),
        f.layer_norm(w, (6,), x[0, 0, 0]),
        f.rms_norm(x, (6,), w[0], eps=0.1),
    ],
    "batch norm": lambda w, x: [
        f.batch_norm(x, w[0], w[1] * w[1], w[2], w[3]),
        f.batch_norm(x[0, 0], x[0, 0, 0], w[0] * w[0]),
        aten._native_batch_norm_legit_no_training(x, None, w[0], w[1], w[2] * w[2], 0.1, 0.2)[0],
    ],
    "spelled out": lambda w, x: [
        w[0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)),
        x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
        x / torch.sqrt(torch.mean(x**2, dim=-2, keepdim=True) + 0.2),
        0.5 * x * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * torch.pow(x, 3.0)))),
    ],
    "padding": lambda w, x: [f.pad(x, (1, 2)), aten.constant_pad_nd(x, [0, 1, 2, 0, 1, 1])],
    "upsampling": lambda w, x: [
        f.interpolate(x, scale_factor=2.0),
        f.interpolate(x, (8, 12)),
        f.interpolate(x, scale_factor=2.0, mode="nearest-exact"),
    ],
    "unit vectors": lambda w, x: [f.normalize(x), f.normalize(x, dim=-1, eps=2.5), f.normalize(w)],
    "attention": lambda w, x: [
        sdpa(x, x, x),
        sdpa(x, x, x, w[:4, :4], scale=0.3),
        sdpa(w[None, None], x[:1, :1], x[1:, :1]),
    ],
}

LEFT_TO_PYTORCH: dict[str, Callable] = {
    "strided slice": lambda w, x: x[..., ::2],
    "scaled sum": lambda w, x: torch.add(x, w[0], alpha=2),
    "other powers": lambda w, x: x**3 + 2**x + x.abs() ** w[0, 0],
    "floor division": lambda w, x: torch.div(x, 0.3, rounding_mode="floor"),
    "integers": lambda w, x: (x * 9).long() * 3 + 1,
    "doubles": lambda w, x: f.linear(x.double(), w.double()),
    "scaled product": lambda w, x: torch.addmm(w[0], x[0, 0], w, beta=0.5),
    "product of inputs": lambda w, x: x[0, 0].mm(x[1, 1].t()),
    "batched product": lambda w, x: x @ x.mT,
    "grouped convolution": lambda w, x: f.conv2d(x, w.view(6, 3, 2, 1), groups=2),
    "unbatched convolution": lambda w, x: f.conv2d(x[0], w.view(6, 6, 1, 1)),
    "dilated and transposed": lambda w, x: f.conv_transpose2d(x, w.view(6, 1, 2, 3), dilation=2),
    "unit sums": lambda w, x: f.normalize(x, p=1),
    "unit pictures": lambda w, x: f.normalize(x, dim=(2, 3)),
    "tiles": lambda w, x: x.repeat(1, 2, 2, 1),
    "norm of two axes": lambda w, x: f.layer_norm(x, (4, 6)),
    "norm of the batch itself": lambda w, x: f.batch_norm(x, None, None, training=True),
    "variance as an input": lambda w, x: f.batch_norm(x, w[0], x[0, 0, 0] * x[0, 0, 0]),
    "nearly RMSNorm": lambda w, x: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 0.1),
    "norm of another tensor": lambda w, x: x / torch.sqrt((x + 1).pow(2).mean(1, True) + 0.1),
    "norm of fourth powers": lambda w, x: x / torch.sqrt(x.pow(4).mean(1, True) + 0.1),
    "nearly GELU": lambda w, x: 0.5 * x * (1 + torch.tanh(0.79 * (x + 0.044715 * x.pow(3)))),
    "pooling": lambda w, x: f.max_pool2d(f.conv2d(x, w.view(6, 6, 1, 1)), 2, return_indices=True),
    "reflection": lambda w, x: f.pad(x, (1, 1, 1, 1), "reflect"),
    "padding with ones": lambda w, x: f.pad(x, (1, 1), value=1.0),
    "cropping": lambda w, x: f.pad(x, (-1, 1)),
    "odd upsampling": lambda w, x: f.interpolate(x, scale_factor=2.1),
    "grouped queries": lambda w, x: sdpa(x, x[:, :2], x[:, 2:4], enable_gqa=True),
    "several results": lambda w, x: x.max(1),
    "spectrum": lambda w, x: torch.fft.ifftn(torch.fft.fftn(x, dim=(2, 3)) * w[0], dim=(2, 3)).real,
    "empty": lambda w, x: x[:, :0].sum(1) + x[:, 0],
    "infinite constant": lambda w, x: x.masked_fill(x > 1, -torch.inf).softmax(-1),
}


def case(function: Callable) -> tuple[nn.Module, torch.Tensor]:
    return Lambda(function, torch.randn(6, 6)), torch.randn(2, 6, 4, 6)


@pytest.mark.parametrize("target", [None, NO_TEMPLATES])
@pytest.mark.parametrize("name", CONVERTED)
def test_converted(any_harness: Harness, name: str, target: str | None) -> None:
    built = any_harness.check(*case(CONVERTED[name]), target=target)
    assert not [step for step in built.steps if step.startswith("aten.")]


def test_every_converter_has_a_case() -> None:
    met = set()
    for function in CONVERTED.values():
        module, x = case(function)
        met |= {str(node.target) for node in capture(module, [x])[0].module.graph.nodes}
    named = {name.split(".")[1] for name in met if name.startswith("aten.")}
    assert set(CONVERTERS) - named == {"accel.attend", "accel.cross_attend"}  # See test_cache.py.


@pytest.mark.parametrize("name", LEFT_TO_PYTORCH)
def test_left_to_pytorch(any_harness: Harness, name: str) -> None:
    built = any_harness.check(*case(LEFT_TO_PYTORCH[name]))
    assert [step for step in built.steps if step.startswith("aten.")]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_compute_in_fp32(any_harness: Harness, dtype: torch.dtype) -> None:
    module = nn.Sequential(nn.Linear(19, 21), nn.Tanh()).to(dtype)
    x = torch.randn(5, 19).to(dtype)
    (actual,) = any_harness.build(module, x)(x)
    assert actual.dtype == dtype
    assert error(actual, eager(module.float(), x.float())[0].to(dtype)) < 1e-4


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda w, x: x.as_strided((2, 2), (1, 1)), "as_strided"),
        (lambda w, x: x.to(torch.float8_e5m2), "float8"),
    ],
)
def test_what_cannot_be_built_says_why(
    any_harness: Harness, function: Callable, cause: str
) -> None:
    with pytest.raises(UnsupportedError, match=cause):
        any_harness.build(*case(function))
