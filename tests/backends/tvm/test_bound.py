"""The error bound alone, with no check: hard inputs give eager's result, and easy ones no move."""

import copy
import math
import random
from collections.abc import Callable

import pytest
import torch
from accel_backends.tvm.cpu.bound import LIMITS
from torch import Tensor, nn
from torch.nn import functional

from accel.dispatch.check import TOLERANCES
from tests.backends.tvm.harness import Built, Harness, Lambda, StoredWeight, eager, error

DRAWS = 6


def on_pixels(*layers: nn.Module) -> Lambda:
    """Takes and gives channels last, as the other layers do."""
    return Lambda(lambda net, x: net(x.movedim(-1, 1)).movedim(1, -1), nn.Sequential(*layers))


def geglu(linear: nn.Module, x: Tensor) -> Tensor:
    value, gate = linear(x).chunk(2, dim=-1)
    return value * functional.gelu(gate)


def doubled(conv: nn.Module) -> Lambda:
    return on_pixels(nn.Upsample(scale_factor=2), conv)


# The kernel, a layer that gets it, and the shape of its input.
LAYERS = {
    "linear": ("Gemm", lambda: nn.Linear(200, 150, bias=False), (2, 70, 200)),
    "geglu": ("Gemm", lambda: Lambda(geglu, nn.Linear(160, 320)), (2, 50, 160)),
    "decode": ("MatVec", lambda: nn.Linear(256, 192, bias=False), (1, 2, 256)),
    "strided": ("Gemm", lambda: on_pixels(nn.Conv2d(24, 40, 3, 2, 1)), (1, 31, 33, 24)),
    "3x3": ("Winograd", lambda: on_pixels(nn.Conv2d(32, 32, 3, 1, 1, bias=False)), (1, 33, 30, 32)),
    "doubled": ("Winograd", lambda: doubled(nn.Conv2d(32, 48, 3, 1, 1)), (1, 17, 15, 32)),
}


def harden(kind: str, rng: random.Random, rows: Tensor, weight: Tensor) -> None:
    """Channel 0 is the odd one."""
    size, row = 10 ** rng.uniform(1, 5), rng.randrange(len(rows))
    if kind in ("channel", "carried channel", "pruned"):
        rows[:, 0] *= size
        weight[int(kind == "carried channel") :, 0] /= size
        weight[torch.rand(len(weight)) < 0.8 * (kind == "pruned")] = 0
    elif kind == "weights":
        rows[:, 0] /= size
        weight[: rng.choice([1, 4, 12]), 0] *= size
    elif kind == "token":
        rows[row] *= size**2
    elif kind == "token's channel":
        rows[row, 0] *= size
        weight[:, 0] /= size
    elif kind == "offset":
        rows += size**0.6
        weight -= weight.mean(1, keepdim=True)
    elif kind == "flat":
        rows[row:] = rng.choice([0, 1, size])
    elif kind == "scale":
        size = 10 ** rng.uniform(-30, 30)
        rows *= size
        weight /= rng.choice([1, size])


LAYER_KINDS = ("channel", "carried channel", "pruned", "weights", "token", "token's channel")
LAYER_KINDS += ("offset", "flat", "scale")


def afresh(built: Built) -> Built:
    """With no layer moved, and the weights read again."""
    built.weights = {
        name: StoredWeight(w.tensor, w.version + 1) for name, w in built.weights.items()
    }
    built.move({})
    return built


def exact(module: nn.Module, *inputs: Tensor) -> Tensor:
    return eager(copy.deepcopy(module).double(), *(x.double() for x in inputs))[0]


def row_error(actual: Tensor, expected: Tensor) -> float:
    """As if a norm followed, after which a faint row counts as much as a bright one."""
    sizes = expected.norm(dim=-1, keepdim=True)
    sizes = sizes.where(sizes > 0, 1e-3 * sizes.max())
    return max(error(actual, expected), error(actual / sizes, expected / sizes))


def assert_bounded(built: Built, kernel: str, actual: Tensor, expected: Tensor, case: str) -> None:
    assert row_error(actual, expected) < TOLERANCES["auto"], case
    assert not built.doubted and built.program.library_share == 0, case
    assert {kernel, "Gemm"} & set(built.steps)


def check_hard_inputs(harness: Harness, name: str, kinds: tuple[str, ...]) -> None:
    kernel, make, shape = LAYERS[name]
    module, rng = make(), random.Random(name)
    built = harness.check(module, torch.randn(shape), precision="auto")
    assert kernel in built.steps
    weight = next(module.parameters()).data
    original = weight.clone()
    for kind in kinds * DRAWS:
        x = torch.randn(shape)
        harden(kind, rng, x.view(-1, shape[-1]), weight.copy_(original))
        if not eager(module, x)[0].isfinite().all():
            continue
        # The carried channel would hide the rest.
        rest = slice(int(kind == "carried channel"), None)
        actual, expected = afresh(built)(x)[0][..., rest], exact(module, x)[..., rest]
        assert_bounded(built, kernel, actual, expected, kind)
        assert kind != "scale" or not built.moved


@pytest.mark.parametrize("name", LAYERS)
def test_hard_inputs_to_a_layer(harness: Harness, name: str) -> None:
    check_hard_inputs(harness, name, LAYER_KINDS)


@pytest.mark.parametrize("name", ["linear", "3x3"])
def test_hard_inputs_at_the_other_vector_width(
    harness: Harness, other_width: int, name: str
) -> None:
    check_hard_inputs(harness, name, ("carried channel", "token's channel", "offset", "scale"))


ACTIVATED = {
    "relu": (nn.ReLU, "linear"),
    "sigmoid": (nn.Sigmoid, "linear"),
    "scaled gelu": (lambda: Lambda(lambda x: functional.gelu(x * 0.5)), "linear"),
    "silu": (nn.SiLU, "decode"),
    "relu after a convolution": (nn.ReLU, "3x3"),
}


@pytest.mark.parametrize("name", ACTIVATED)
def test_an_activation_that_passes_only_the_faint_results(harness: Harness, name: str) -> None:
    """An outlier takes most results far below zero, and drowns the few that do not depend on it."""
    activation, layer = ACTIVATED[name]
    kernel, make, shape = LAYERS[layer]
    module = nn.Sequential(make(), activation())
    weight = next(module.parameters()).data
    weight[:, 0] = -weight[:, 0].abs() - 0.02
    weight[::24, 0] = 0
    built = harness.check(module, x := torch.randn(shape), precision="auto")
    assert kernel in built.steps and not built.moved
    for size in (1e2, 1e3, 1e4):
        x[..., 0] = size
        assert error(afresh(built)(x)[0], exact(module, x)) < LIMITS["auto"], size
        assert not built.doubted


def test_a_gate_that_passes_only_its_faint_results(harness: Harness) -> None:
    module, x = LAYERS["geglu"][1](), torch.randn(LAYERS["geglu"][2])
    built = harness.check(module, x, precision="auto")
    gates = next(module.parameters()).data[160:, 0]
    gates[:], gates[::24], x[..., 0] = -0.05, 0, 1e4
    assert_bounded(built, "Gemm", afresh(built)(x)[0], exact(module, x), "gate")


def test_a_sparse_relu_does_not_move(harness: Harness) -> None:
    module = nn.Sequential(nn.Linear(256, 2048), nn.ReLU())
    module[0].bias.data -= 1.2  # About one result in fifty passes.
    built = harness.check(module, torch.randn(1, 1, 256), precision="auto")
    for _ in range(200):
        built(torch.randn(1, 1, 256))
    assert not built.moved


def harden_attention(kind: str, rng: random.Random, q: Tensor, k: Tensor, v: Tensor) -> None:
    size, token = 10 ** rng.uniform(1, 4), rng.randrange(k.shape[2])
    if kind == "sink":
        q *= rng.choice([0.01, 0.3, 1])
        q[..., 0], k[..., 0], k[:, :, token, 0] = 4, 0, rng.uniform(8, 25)
        v += rng.choice([0, 1])
        v[:, :, token] *= rng.choice([0, 0.02, 1])
    elif kind == "channel":
        size **= rng.choice([-1, 1])
        q[..., 0] *= size
        k[..., 0] /= size
    elif kind == "token":
        rng.choice([q, k, v])[:, :, token % q.shape[2]] *= size
    elif kind == "unseen value":
        q[..., 0], k[..., 0], k[:, :, token, 0] = 4, 0, -60
        v[:, :, token] *= size
    elif kind == "two sinks":
        q[..., 0], k[..., 0] = size, 0
        k[:, :, [token, token - 5], 0] = 5
    elif kind == "offset":
        rng.choice([k, v]).add_(size)
    elif kind == "flat":
        rng.choice([q, k, v])[:, :, token % q.shape[2] :] = rng.choice([0, 1])
    elif kind == "scale":
        size = 10 ** rng.uniform(-30, 30)
        q *= size
        k /= size
        v *= 10 ** rng.uniform(-30, 30)


@pytest.mark.parametrize(("size", "keys"), [(64, 1024), (40, 300)])
def test_hard_inputs_to_attention(harness: Harness, size: int, keys: int) -> None:
    def draw() -> list[Tensor]:
        return [torch.randn(1, 2, tokens, size) for tokens in (100, keys, keys)]

    module, rng = Lambda(functional.scaled_dot_product_attention), random.Random(size)
    built = harness.check(module, *draw(), precision="auto")
    kinds = (
        "sink",
        "sink",
        "channel",
        "token",
        "unseen value",
        "two sinks",
        "offset",
        "flat",
        "scale",
    )
    for kind in kinds * DRAWS:
        harden_attention(kind, rng, *(inputs := draw()))
        assert_bounded(built, "Attention", afresh(built)(*inputs)[0], exact(module, *inputs), kind)
        assert built.moved in ({}, {"(attention)": "fp32"})


@pytest.mark.parametrize("keys", [5, 77, 203])
def test_hard_inputs_to_masked_attention(harness: Harness, keys: int) -> None:
    """Hidden keys share their blocks' scales with the keys that are seen."""

    def draw() -> list[Tensor]:
        mask = torch.randn(1, 2, 100, keys)
        mask[..., keys // 2 + 1 :] = rng.choice([-math.inf, -1e4, torch.finfo().min])
        return [*(torch.randn(1, 2, tokens, 40) for tokens in (100, keys, keys)), mask]

    module, rng = Lambda(functional.scaled_dot_product_attention), random.Random(keys)
    built, moves = harness.check(module, *draw(), precision="auto"), 0
    for kind in ("hidden key", "hidden value", "bias as a sink", "large scores") * DRAWS:
        q, k, v, mask = inputs = draw()
        size = 10 ** rng.uniform(0, 3)
        if kind == "bias as a sink":
            mask[..., 0] += 4 * math.log10(size) + 2
            v[:, :, 0] = 0
        elif kind == "large scores":
            q *= min(size, 100)
        else:
            (k if kind == "hidden key" else v)[:, :, keys // 2 + 1 :] *= size
        assert_bounded(built, "Attention", afresh(built)(*inputs)[0], exact(module, *inputs), kind)
        moves += bool(built.moved)
    assert 0 < moves < 4 * DRAWS


def test_one_key_with_all_the_weight_needs_no_exact_scores(harness: Harness) -> None:
    q, k, v = torch.randn(3, 1, 2, 400, 64)
    q[..., 0], k[:, :, 77, 0] = 300, 600
    harness.check(Lambda(functional.scaled_dot_product_attention), q, k, v, precision="auto")


def stored_statistics(net: nn.Module, x: Tensor) -> None:
    for norm in net.modules():
        norm.momentum = 1.0
    eager(net.train(), x)


def spelled_out(x: Tensor) -> Tensor:
    centred = x - x.mean((2, 3), keepdim=True)
    return centred * centred.square().mean((2, 3), keepdim=True).rsqrt()


def min_max(x: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return (x - low) / (high - low)


def over_deviation(x: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(x, (2, 3), keepdim=True)
    return x / deviation - mean / deviation


NORMS: dict[str, Callable[[], nn.Module]] = {
    "group": lambda: nn.GroupNorm(32, 32),
    "instance": lambda: nn.InstanceNorm2d(32),
    "layer": lambda: nn.LayerNorm(36),
    "layer, on two axes": lambda: nn.LayerNorm((36, 36)),
    "batch": lambda: nn.BatchNorm2d(32, track_running_stats=False),
    "batch, stored": lambda: nn.BatchNorm2d(32),
    "spelled out": lambda: Lambda(spelled_out),
    "deviation": lambda: Lambda(over_deviation),
    "min-max": lambda: Lambda(min_max),
    "gradient": lambda: Lambda(lambda x: x[..., 1:] - x[..., :-1]),
}


@pytest.mark.parametrize("name", NORMS)
def test_what_removes_a_large_mean_moves_the_layers_before_it(harness: Harness, name: str) -> None:
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), NORMS[name]()
    net, photo = nn.Sequential(*layers, nn.Conv2d(32, 16, 1)), torch.rand(1, 3, 40, 40)
    stored_statistics(net, photo - 0.5)
    built = harness.check(net, photo - 0.5, precision="auto")
    for contrast in (0.1, 0.02, 0.004):
        stored_statistics(net, fog := 0.8 + contrast * photo)
        assert error(afresh(built)(fog)[0], exact(net.eval(), fog)) < TOLERANCES["auto"]
    assert built.moved.keys() == {"0", "2"}


def test_a_bias_that_cancels_the_product_moves_it(harness: Harness) -> None:
    linear, x = nn.Linear(256, 256), torch.randn(40, 256) + 300
    built = harness.check(linear, x, precision="auto")
    linear.bias.data.copy_(-300 * linear.weight.data.sum(1))
    assert error(afresh(built)(x)[0], exact(linear, x)) < 1e-3
    assert built.moved == {"": "fp32"}


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_norms_overflow_unseen_at_no_scale(harness: Harness, scale: float) -> None:
    x = torch.randn(2, 32, 9, 32)
    for norm in (nn.LayerNorm(32), nn.RMSNorm(32, eps=1e-6), nn.GroupNorm(4, 32)):
        built = harness.build(norm, x)
        actual = built(x * scale)[0]
        assert built.doubted == (scale == 1e30)
        assert built.doubted or error(actual, eager(norm, x * scale)[0]) < 1e-5


@pytest.mark.parametrize("spot", [1e4, 1e8])
@pytest.mark.parametrize("name", ["3x3", "doubled"])
def test_a_bright_spot_drowns_no_neighbour(
    harness: Harness, precision: str, name: str, spot: float
) -> None:
    _, make, shape = LAYERS[name]
    module, x = make(), torch.randn(shape)
    built = harness.check(module, x, precision=precision)
    x[0, 8, 8] *= spot
    assert row_error(built(x)[0], exact(module, x)) < TOLERANCES[precision]
    is_direct = spot > 1e4 or precision == "fp32"
    assert list(built.moved.values()) == ["fp32 direct" if is_direct else "fp32"]


def test_winograd_keeps_the_zeros_of_a_hole(harness: Harness, precision: str) -> None:
    _, make, shape = LAYERS["3x3"]
    module, x = make(), torch.randn(shape)
    built = harness.check(module, x, precision=precision)
    x[0, 5:22, 6:19] = 0
    assert torch.equal(built(x)[0] == 0, eager(module, x)[0] == 0)


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("name", LAYERS)
def test_zero_rows_and_pruned_columns_are_exact(
    harness: Harness, name: str, precision: str
) -> None:
    _, make, shape = LAYERS[name]
    module, x = make(), torch.randn(2, *shape[1:])
    weight = next(module.parameters()).data
    weight[torch.arange(len(weight)) % 4 > 0], x[0] = 0, 0
    built = harness.check(module, x, precision=precision)
    built(x * 0)
    assert not built.moved and not built.doubted


def test_int8_moves_a_step_at_a_time(harness: Harness) -> None:
    linear, x = nn.Linear(256, 256), torch.randn(40, 256)
    built, original = harness.check(linear, x, precision="int8"), linear.weight.clone()
    for size, form in ((500, "int16"), (1e5, "fp32")):
        scale = torch.ones(256).index_fill(0, torch.tensor(3), size)
        linear.weight.data.copy_(original / scale)
        assert error(afresh(built)(x * scale)[0], exact(linear, x * scale)) < TOLERANCES["int8"]
        assert built.moved == {"": form}


@pytest.mark.parametrize("name", ["linear", "decode", "3x3"])
def test_the_verdict_does_not_depend_on_the_thread_count(harness: Harness, name: str) -> None:
    _, make, shape = LAYERS[name]
    module, x, before = make(), torch.randn(shape), torch.get_num_threads()
    weight = next(module.parameters()).data
    weight -= weight.mean(1, keepdim=True)
    built, verdicts = harness.build(module, x, precision="auto"), set()
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            offsets = torch.logspace(0, 2, 40).tolist()
            verdicts.add(tuple(afresh(built)(x + each) and bool(built.moved) for each in offsets))
    finally:
        torch.set_num_threads(before)
    [verdict] = verdicts
    assert any(verdict) and not all(verdict)


DECISIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "any": lambda y: y > 0,
    "all": lambda y: y == 9 * 16,
    "sign": torch.sign,
    "floor": lambda y: (y / 2).floor(),
    "quotient": lambda y: y.div(2, rounding_mode="trunc"),
    "cast": lambda y: y.long(),
    "argmax": lambda y: y.flatten(2).argmax(-1),
    "sort": lambda y: y.flatten(2).sort(stable=True).indices,
    "top": lambda y: y.flatten(2).topk(5).indices,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_product_that_feeds_a_decision_is_exact(harness: Harness, name: str) -> None:
    def decide(ones: Tensor, mask: Tensor) -> Tensor:
        return DECISIONS[name](functional.conv2d(mask, ones, padding=1).relu())

    module, mask = Lambda(decide, torch.ones(16, 16, 3, 3)), torch.ones(1, 16, 24, 24)
    mask[..., 3:12, 6:17] = 0
    built = harness.build(module, mask, precision="auto")
    assert torch.equal(built.unmoved(mask)[0], eager(module, mask)[0])


def arithmetics(built: Built) -> list[str]:
    return [
        step.attrs["arithmetic"] for step in built.program.plan.steps if step.attrs.get("flops")
    ]


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (lambda: nn.Linear(32, 32), "int16"),
        (lambda: nn.Sequential(nn.Linear(32, 32, bias=False), nn.RMSNorm(32, 1e-6)), "int16"),
        (lambda: nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU()), "fp32"),
    ],
)
def test_only_layers_that_pass_zeros_on_are_exact_too(harness: Harness, make, first: str) -> None:
    module = Lambda(lambda a, b, x: b(a(x)).argmax(-1), make(), nn.Linear(32, 32, bias=False))
    assert arithmetics(harness.build(module, torch.randn(9, 32), precision="auto")) == [
        first,
        "fp32",
    ]


def test_asking_for_infinities_decides_nothing(harness: Harness) -> None:
    module = Lambda(lambda f, x: [y := f(x), y.isinf()], nn.Linear(32, 32))
    assert arithmetics(harness.build(module, torch.randn(9, 32), precision="auto")) == ["int16"]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("name", LAYERS)
def test_what_is_not_finite_is_noticed_and_moves_nothing(
    harness: Harness, name: str, value: float
) -> None:
    _, make, shape = LAYERS[name]
    x = torch.randn(shape)
    built = harness.build(make(), x, precision="auto")
    x.view(-1, shape[-1])[1, :4] = value
    built(x)
    assert built.doubted and not built.moved
