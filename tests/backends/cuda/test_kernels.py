"""Each template's real PTX, run on the simulator against eager fp32.

Compiling takes most of the time, so cases share kernels where they can.
"""

import pytest
import torch
from accel_backends.tvm.cuda.kernels import gemm
from accel_backends.tvm.cuda.passes import fuse_norms
from accel_backends.tvm.cuda.runtime.device import COUNTERS
from torch import nn
from torch.nn import functional

from accel.errors import UnsupportedError
from tests.backends.cuda.harness import T4, check, gpu_compiler, in_fp32, randn_fp16
from tests.backends.tvm.harness import TOLERANCE, Lambda, error

pytestmark = pytest.mark.usefixtures("gpu")
attend = functional.scaled_dot_product_attention

CONVOLUTIONS = {
    "padded": (lambda conv, x: conv(x), dict(padding=1)),
    "strided and dilated": (lambda conv, x: conv(x), dict(stride=(2, 1), dilation=(1, 2))),
    "padded at one end": (lambda conv, x: conv(functional.pad(x, (0, 1, 0, 1))), dict(stride=2)),
    "upsampled": (
        lambda conv, x: conv(functional.interpolate(x, scale_factor=2.0)),
        dict(padding=1),
    ),
}


def convolution(case: str) -> nn.Module:
    function, settings = CONVOLUTIONS[case]
    layer = nn.Conv2d(72, 70, 3, **settings)
    return Lambda(lambda f, x: function(f, x.permute(0, 3, 1, 2)), layer).half()


def gated() -> nn.Module:
    def function(linear, x):
        value, gate = linear(x).chunk(2, dim=-1)
        return value * functional.gelu(gate)

    return Lambda(function, nn.Linear(40, 2 * 37)).half()


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(planner, case):
    built = check(planner, convolution(case), randn_fp16(2, 6, 8, 72))
    assert built.steps == ["Gemm"]


def test_a_transposed_convolution_of_unit_vectors(planner):
    module = Lambda(lambda f, x: f(functional.normalize(x)), nn.ConvTranspose1d(72, 35, 4, 2, 1))
    assert "Gemm" in check(planner, module.half(), randn_fp16(2, 72, 9)).steps


def test_a_gated_layer_of_odd_width_reads_and_writes_the_callers_tensors(planner):
    assert check(planner, gated(), randn_fp16(3, 5, 40)).steps == ["Gemm"]


@pytest.mark.parametrize("tile", [*gemm._LARGEST, gemm._LARGE], ids=str)
def test_the_tiles_of_large_layers(planner, monkeypatch, tile):
    monkeypatch.setattr(gemm.Product, "default_tile", lambda *_: tile)
    check(
        planner,
        Lambda(lambda f, x: f(x), nn.Conv2d(40, 150, 3, 1, 1)).half(),
        randn_fp16(2, 40, 9, 9),
    )


def test_a_split_sum_gives_the_same_bits_whichever_block_ends_last(planner):
    module, x = convolution("padded"), randn_fp16(1, 6, 8, 72)
    built = check(planner, module, x)
    [step] = built.program.plan.steps
    assert step.attrs["scratch_bytes"] > 4 * COUNTERS and step.attrs["blocks"] > 2
    assert all(torch.equal(built(x)[0], built(x)[0]) for _ in range(2))


def test_bf16_is_multiplied_and_stored_as_it_is(planner):
    module = Lambda(_self_attention, nn.Linear(40, 240)).bfloat16()
    module.part0.weight.data[:160] *= 1e-6
    built = check(planner, module, torch.randn(2, 9, 40).bfloat16() * 1e6)  # Far beyond fp16.
    assert built.steps == ["Gemm", "Attention"]
    assert {b.dtype for b in built.program.plan.buffers if b.size > 240} == {"bfloat16"}


@pytest.mark.parametrize(
    ("precision", "size", "queries", "keys"),
    [("auto", 40, 70, 77), ("auto", 160, 17, 33), ("auto", 512, 9, 40), ("fp32", 176, 20, 21)],
)
def test_attention(planner, precision, size, queries, keys):
    def function(q, k, v):
        q, k, v = (x.unflatten(2, (2, -1)).transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v).transpose(1, 2).flatten(2)

    inputs = [randn_fp16(2, tokens, 2 * size) for tokens in (queries, keys, keys)]
    inputs = [x.float() for x in inputs] if precision == "fp32" else inputs
    assert "Attention" in check(planner, Lambda(function), *inputs, precision=precision).steps


def test_attention_with_rows_that_are_masked_throughout(planner):
    q, k, v = (randn_fp16(2, 2, 19, 16) for _ in range(3))
    mask = torch.randn(2, 1, 19, 19)
    mask[:, :, :, 5], mask[0, :, 3], mask[1, :, 4] = -torch.inf, -torch.inf, torch.finfo().min
    module = Lambda(lambda q, k, v, mask: attend(q.float(), k.float(), v.float(), mask))
    assert "Attention" in check(planner, module, q, k, v, mask).steps


def test_causal_attention_with_a_mask(planner):
    module = Lambda(lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True))
    inputs = *(randn_fp16(2, 2, 19, 16) for _ in range(3)), torch.rand(2, 1, 1, 19) > 0.4
    assert "Attention" in check(planner, module, *inputs).steps


def test_a_product_that_feeds_a_decision_is_exact(planner):
    weight, x = (torch.randint(-3000, 3000, shape).float() for shape in ((16, 8), (9, 16)))
    module = Lambda(lambda weight, x: (x @ weight).long(), weight.sign())
    built = check(planner, module, x)
    assert torch.equal(built(x)[0], module(x))


@pytest.mark.parametrize("is_large", [False, True])
def test_statistics_hold_when_the_mean_dwarfs_the_spread(planner, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(fuse_norms, "fits_a_block", lambda *_: False)
    groups, rows, rms = nn.GroupNorm(3, 12), nn.LayerNorm(12), nn.RMSNorm(12, eps=1e-6)
    for parameter in (*groups.parameters(), *rows.parameters()):
        nn.init.normal_(parameter)
    module = Lambda(lambda g, r, s, x: (g(x.mT).mT, r(x) + s(x)), groups, rows, rms)
    built = check(planner, module, torch.randn(2, 75, 12) + 30, precision="fp32")
    assert ("GroupAffine" if is_large else "GroupNorm") in built.steps
    assert {"RowNorm", "RowStatistics"} <= set(built.steps)


@pytest.mark.parametrize("shape", [(2, 700, 20), (1, 3, 300)], ids=str)
def test_a_norm_and_its_activation_are_one_launch(planner, shape):
    def function(groups, rows, x):
        return functional.silu(groups(x.mT)).mT, functional.gelu(rows(x))

    module = Lambda(function, nn.GroupNorm(2, shape[2]), nn.LayerNorm(shape[2])).half()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    x = randn_fp16(*shape)
    x[0, 0, 0] = 3000
    steps = check(planner, module, x).steps
    assert [step for step in steps if step != "Copy"] == ["GroupNorm", "RowNorm"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_t4_has_pytorchs_products_and_our_other_kernels(planner, plug_in, share_memory, dtype):
    def function(norm, linear, x, mask):
        q, k, v = linear(norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, mask).transpose(1, 2).flatten(2)

    plug_in(75)
    module = Lambda(function, nn.LayerNorm(40), nn.Linear(40, 240)).to(dtype)
    inputs = torch.randn(2, 9, 40).to(dtype), torch.rand(2, 1, 9, 9) > 0.3
    with pytest.raises(UnsupportedError, match="need a PyTorch with CUDA"):
        check(planner, module, *inputs, target=T4)
    share_memory()
    built = check(planner, module, *inputs, target=T4, library_kernels=False)
    kernels = {path.name.partition("_")[0] for path in built.folder.glob("*.kernel")}
    assert built.program.library_share == 1 and kernels - {"Copy"} == {"RowNorm", "Pointwise"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_t4_rounds_as_pytorch_does(planner, dtype):
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, -torch.inf, torch.nan, -0.3])
    built = planner.build(Lambda(lambda x: x.to(dtype)), x, compiler=gpu_compiler(target=T4))
    assert built.steps == ["Copy"]
    torch.testing.assert_close(built(x)[0], x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_activations_keep_nan_and_survive_extremes(planner):
    def function(x):
        tanh = functional.gelu(x[3], approximate="tanh")
        return (
            x[0].sigmoid() + functional.silu(x[1]) - functional.gelu(x[2]) + tanh + x[4].relu() / 3
        )

    x = torch.randn(5, 3, 33) * 3
    x[:, 0, :5] = torch.eye(5) * torch.tensor([-200.0, -200, 200, -200, 200])
    built = check(planner, Lambda(function), x, precision="fp32")
    x[:, 0, :5] = torch.where(torch.eye(5) > 0, torch.nan, 0)
    assert built(x)[0][0, :6].isnan().tolist() == [True] * 5 + [False]


def test_the_sine(planner):
    x = torch.randn(2, 3, 40) * torch.logspace(-3, 3, 40)
    assert check(planner, Lambda(torch.sin), x, precision="fp32").steps == ["Pointwise"]


def test_bf16_goes_in_and_out(planner):
    x = torch.randn(3, 4, 5).bfloat16()
    built = planner.build(Lambda(lambda x: x.mT.contiguous()), x, compiler=gpu_compiler())
    assert torch.equal(built(x)[0], x.mT)
    assert set(built.steps) == {"Copy"}


def test_fp32_products_are_as_exact_as_eagers(planner):
    check(planner, nn.Linear(600, 20), torch.randn(7, 600), precision="fp32")


def test_a_residual_stream_beyond_fp16_stays_finite(planner):
    def function(stem, norm, conv, x):
        x = stem(x)
        return x + 1e5 * conv(functional.silu(norm(x)))

    parts = nn.Conv2d(3, 16, 1), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3, padding=1)
    built = check(planner, Lambda(function, *parts), torch.randn(1, 3, 5, 7) * 1e6)
    libraries = [s.attrs["library"] for s in built.program.plan.steps if "library" in s.attrs]
    assert [library and library["arithmetic"] for library in libraries] == ["tf32", None]


@pytest.mark.parametrize("case", [*CONVOLUTIONS, "gated", "attention"])
def test_pytorchs_kernels_take_over_where_they_are_faster(planner, gpu, share_memory, case):
    """On a simulated GPU they always are."""
    share_memory()
    if case in CONVOLUTIONS:
        module, x = convolution(case), randn_fp16(2, 6, 8, 72)
    elif case == "gated":
        module, x = gated(), randn_fp16(3, 5, 40)
    else:
        module, x = Lambda(_self_attention, nn.Linear(40, 240)).half(), randn_fp16(2, 9, 40)
    built = check(planner, module, x)
    assert built.program.library_share > 0 and built.program.plan.library_share == 0
    assert error(built(-x)[0], in_fp32(module, -x)[0]) <= TOLERANCE["auto"]


def _self_attention(linear, x):
    q, k, v = linear(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return attend(q, k, v).transpose(1, 2).flatten(2)
