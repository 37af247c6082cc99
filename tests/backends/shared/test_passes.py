import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

import accel
from accel.dispatch import check
from tests.backends.shared.harness import Compiled, Net, exact, noise

LAYER = "(linear|apply)"
SDPA = "aten_scaled_dot_product_attention_default"


def projections():
    return {name: nn.Linear(16, width) for name, width in dict(q=16, k=8, v=8).items()}


@pytest.mark.parametrize(("fuse_qkv", "products"), [(True, 1), (False, 3)])
def test_projections_of_one_input_are_one_product(backend, fuse_qkv, products):
    net = Net(lambda net, x: (net.q(x), net.k(x), net.v(x)), projections)
    compiled = exact(backend, net, noise(2, 5, 16), fuse_qkv=fuse_qkv)
    assert compiled.count(LAYER) == products
    for result in compiled.result:
        result.view(-1).zero_()  # Contiguous, as eager's are.
    for model in (compiled.plain, compiled.fast):
        model.k.weight.data.neg_()
    assert compiled.error(noise(2, 5, 16)) < 1e-5
    assert compiled.record.builds + compiled.record.cache_hits == 1


def test_a_product_with_a_weight_is_a_layer(backend):
    net = Net(lambda net, x: net.a(x) @ net.a.weight.T, lambda: {"a": Conv1D(24, 16)})
    assert exact(backend, net, noise(2, 5, 16)).count(LAYER) == 2


def test_batch_norms_fold_and_follow_their_statistics(backend):
    def layers():
        norms = {"norm": nn.BatchNorm2d(8), "bare": nn.BatchNorm2d(8, affine=False)}
        return {"a": nn.Conv2d(8, 8, 3, groups=2), "b": nn.Conv2d(8, 8, 1, bias=False)} | norms

    x = noise(1, 8, 6, 6)
    compiled = exact(backend, Net(lambda n, x: n.bare(n.b(n.norm(n.a(x)).relu())), layers), x)
    assert compiled.count(r"\w*batch_norm\w*") == 0
    assert compiled.count("convolve") == 2
    for model in (compiled.plain, compiled.fast):
        for tensor in (*model.norm.parameters(), *model.bare.buffers(), model.norm.running_var):
            if tensor.ndim:
                tensor.data += noise(8).abs()
    assert compiled.error(x) < 1e-5


@pytest.mark.parametrize(
    ("scaling", "stride", "is_folded"),
    [
        ({"scale_factor": 2.0}, 1, True),
        ({"size": (9, 12)}, 1, False),
        ({"scale_factor": 2.0}, 2, False),
    ],
)
def test_upsampling_folds_into_its_convolution(backend, scaling, stride, is_folded):
    net = Net(
        lambda net, x: net.conv(functional.interpolate(x, **scaling)),
        lambda: {"conv": nn.Conv2d(8, 4, 3, stride, 1)},
    )
    assert exact(backend, net, noise(2, 8, 5, 6)).count("convolve") == (not is_folded)


def test_a_residual_is_overwritten_only_if_nothing_needs_it(backend):
    def blocks(net, x):
        kept = net.a(x) + x
        spent = net.b(kept) + kept
        return (net.a(net.b(spent)) + spent).relu(), kept

    net = Net(blocks, lambda: {name: nn.Conv2d(8, 8, 3, padding=1) for name in "ab"})
    assert exact(backend, net, noise(1, 8, 6, 6)).count("convolve_into") == 1


def with_baddbmm(net, q, k, v, mask):
    return torch.baddbmm(mask, q, k.mT, alpha=0.3).softmax(-1).bmm(v)


def with_matmul(net, q, k, v, mask):
    return (q @ k.transpose(1, 2) / 3 + mask[0]).softmax(-1) @ v


def keeping_the_map(net, q, k, v, mask):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@pytest.mark.parametrize(
    ("attend", "fused"), [(with_baddbmm, 1), (with_matmul, 1), (keeping_the_map, 0)]
)
def test_attention_that_is_spelt_out(backend, attend, fused):
    inputs = noise(2, 5, 8), noise(2, 7, 8, seed=1), noise(2, 7, 8, seed=2), noise(2, 5, 7)
    assert exact(backend, Net(attend), *inputs).count(SDPA) == fused


def test_a_spelled_out_norm_and_gelu_keep_their_values(backend):
    def layers():
        return {"norm": T5LayerNorm(16), "gelu": NewGELUActivation()}

    exact(backend, Net(lambda net, x: net.gelu(net.norm(x)), layers), noise(2, 5, 16))


def test_a_row_that_is_all_padding_survives_bf16(backend):
    compiled = Compiled(backend, Net(with_matmul), options={"dtype": "bf16"})
    inputs = noise(2, 5, 8), noise(2, 7, 8, seed=1), noise(2, 7, 8, seed=2)
    mask = torch.zeros(1, 5, 7)
    assert compiled.error(*inputs, mask) < 1e-2
    mask[0, :2] = torch.finfo(torch.float32).min
    assert compiled.error(*inputs, mask) < 1e-2
    assert compiled.count(SDPA) == 1


@pytest.mark.usefixtures("causal_with_a_mask")
def test_causal_attention_with_a_mask(backend):
    net = Net(lambda _, *x: functional.scaled_dot_product_attention(*x, is_causal=True))
    exact(backend, net, *noise(3, 1, 2, 9, 8), noise(1, 1, 9, 9) > 0)


def test_a_product_that_feeds_a_decision_is_not_narrowed(backend):
    def decide(net, x):
        return net.k(x).argmax(-1), net.v(x).topk(2).indices, (net.q(x) * 100).floor()

    compiled = Compiled(backend, Net(decide, projections), options={"dtype": "bf16"})
    assert compiled.error(noise(40, 16)) == 0


@pytest.mark.parametrize("scale", [0, 1], ids=["zeros", "noise"])
def test_a_warm_up_vouches_for_no_offset(backend, scale):
    net = Net(lambda net, x: net.q(x), projections)
    net.q.weight.data -= net.q.weight.data.mean(1, keepdim=True)
    compiled = Compiled(backend, net)
    assert compiled.error(noise(40, 16) * scale) < 1e-2
    assert compiled.error(noise(40, 16) / 10 + 10) < 1e-2


def test_layers_of_other_ranks_are_left_alone(backend):
    def unbatched(net, x):
        first, second = net.conv.weight[:2, :, 0, 0]
        return net.norm(net.conv(x)), functional.linear(x, first), functional.linear(x, second)

    net = Net(unbatched, lambda: {"conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm1d(4)})
    net.norm.running_mean += noise(4)
    exact(backend, net, noise(4, 4, 4))


def test_the_reference_turns_tf32_off_on_any_torch():
    def is_on():
        convolutions = getattr(torch.backends.cudnn, "conv", None)
        if convolutions is None:
            return torch.backends.cudnn.allow_tf32
        return convolutions.fp32_precision == "tf32"

    with check.in_fp32(torch.device("cuda")):
        assert not is_on()
    assert is_on()


def test_results_share_memory_as_eagers_do(backend):
    def views(net, x):
        y = net.q(x)
        return torch.einsum("ij->ji", x), net.q.weight.T, y, y[0]

    x = noise(4, 16)
    compiled = exact(backend, Net(views, projections), x)
    owners = x, compiled.fast.q.weight, compiled.result[2], compiled.result[2]
    assert [each.data_ptr() for each in compiled.result] == [each.data_ptr() for each in owners]
    assert compiled.error(x) < 1e-5


def test_a_large_table_is_neither_hashed_on_each_call_nor_stale(backend):
    net = Net(lambda net, ids: net.table(ids), lambda: {"table": nn.Embedding(2048, 64)})
    compiled = exact(backend, net, torch.arange(5))
    compiled.error(torch.arange(5))  # The first call ran the layer itself too, for the check.
    assert torch._C._is_cow_tensor(compiled.fast.table.weight)
    old = compiled.fast.table.weight.data
    compiled.fast.table.weight.data = old.clone()
    assert compiled.error(torch.arange(5)) == 0
    old.neg_()
    assert compiled.error(torch.arange(5)) == 0


def test_an_index_out_of_range_raises_as_in_eager(backend):
    net = Net(lambda net, ids: net.table(ids + 1), lambda: {"table": nn.Embedding(8, 4)})
    fast = accel.compile(net, backend)
    with torch.no_grad():
        fast(torch.tensor([6]))
        assert accel.report(fast)["model"].compiled_calls == 1
        with pytest.raises((IndexError, RuntimeError), match="out of"):  # IPEX raises the second.
            fast(torch.tensor([7]))


def test_bf16_on_request_is_used_and_is_closer_than_eager_bf16(backend):
    def block(net, x):
        x = net.a(x)
        x = x + net.b(functional.silu(net.norm(x)))
        tokens = net.rows(x.flatten(2).mT)[:, None]
        return functional.scaled_dot_product_attention(net.q(tokens), tokens, tokens) + tokens

    def layers():
        norms = {"norm": nn.GroupNorm(2, 16), "rows": nn.LayerNorm(16)}
        return (
            {"a": nn.Conv2d(4, 16, 1), "b": nn.Conv2d(16, 16, 3, padding=1)} | norms | projections()
        )

    x, compiled = (
        noise(1, 4, 6, 6),
        Compiled(backend, Net(block, layers), options={"dtype": "bf16"}),
    )
    error = compiled.error(x)
    with torch.no_grad():
        wide = compiled.plain(x)
        narrow = compiled.plain.bfloat16()(x.bfloat16())
    assert 1e-4 < error < (narrow - wide).norm() / wide.norm()
    assert compiled.record.precision == "auto"


def test_what_depends_on_layout_or_values_runs_eagerly(backend):
    cases = {
        "as_strided": lambda x: x.as_strided((2, 2), (1, 2)),
        "values": lambda x: x[x > 0].sum(),
    }
    for reason, function in cases.items():
        fast = accel.compile(Net(lambda net, x, function=function: function(x)), backend)
        with pytest.warns(accel.FallbackWarning, match=reason):
            assert torch.equal(fast(noise(8)), function(noise(8)))


@torch.no_grad()
def test_a_relu_hides_no_nan(backend):
    def layers():
        return {"a": nn.Conv2d(8, 8, 1), "b": nn.Conv2d(8, 8, 1)}

    x = noise(1, 8, 4, 4).abs()
    for function, bad in [
        (lambda n, x: n.b(n.a(x).relu()), torch.nan),
        (lambda n, x: n.b(n.a(x.sqrt()).relu()), -1.0),
    ]:
        plain = Net(function, layers)
        fast = accel.compile(Net(function, layers), backend, precision="fp32")
        fast(x)
        assert accel.report(fast)["model"].compiled_calls == 1
        spoilt = x.clone()
        spoilt[0, 0, 0, 0] = bad
        with warnings.catch_warnings(action="ignore", category=accel.FallbackWarning):
            assert torch.equal(fast(spoilt).isnan(), plain(spoilt).isnan())
        assert plain(spoilt).isnan().any()
