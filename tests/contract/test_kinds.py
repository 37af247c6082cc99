"""Kinds of layers and of state that today's models are made of."""

import diffusers
import pytest
import torch
from torch import nn

import accel
from tests import models
from tests.contract.pairs import denoise
from tests.contract.test_regions import seeded

row = pytest.mark.row


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def regions(both):
    return [name for record in accel.report(both.fast).values() for name in record.regions]


@row("Layers under `weight_norm`")
@pytest.mark.representative
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(pair, norm):
    def make():
        layers = nn.Conv1d(16, 32, 3), nn.ConvTranspose1d(32, 16, 4, 2)
        return nn.Sequential(norm(layers[0]), nn.Tanh(), norm(layers[1], dim=1))

    def scale(by):
        return lambda model: [each.data.mul_(by) for each in model[0].parameters()]

    both = pair(seeded(make), torch.no_grad()(lambda model: model(noise(2, 16, 20))))
    both.agree()
    loads = both.loads()
    # Weights that have been checked get no eager call, which would set `weight` by itself.
    for by in (2, 0.5):
        both.agree_on_change(scale(by))
        torch.testing.assert_close(both.fast[0].weight, both.plain[0].weight)
    both.assert_no_new_build(loads)
    assert not regions(both)


class Choosing(nn.ModuleList):
    def forward(self, x, number):
        return self[number](x)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@torch.no_grad()
def test_weight_norm_sets_the_weights_of_just_the_layers_that_run():
    make = seeded(lambda: Choosing(nn.utils.weight_norm(nn.Linear(8, 8)) for _ in range(2)))

    def weights(model):
        for layer in model:
            layer.weight_g.mul_(2)
        for number in (0, 1, 1):
            model[1].weight = torch.zeros(8, 8)
            model(noise(2, 8), number)
            yield [layer.weight for layer in model]

    fast = accel.compile(make(), "eager", strict=True)
    torch.testing.assert_close(list(weights(fast)), list(weights(make())))


@row("Layers under `weight_norm`")
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_an_audio_decoder(pair):
    sizes = dict(encoder_hidden_size=16, decoder_channels=16, decoder_input_channels=16)
    make = seeded(
        lambda: diffusers.AutoencoderOobleck(
            **sizes, downsampling_ratios=[2], channel_multiples=[1]
        )
    )
    both = pair(make, torch.no_grad()(lambda model: model.decode(noise(1, 16, 24)).sample))
    both.agree()
    assert not regions(both)


class Around(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.between, self.table = between, None

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


@torch.no_grad()
def on_rows(model):
    return model(noise(8, 32))


@row("A table that is built on first use")
def test_a_lazy_table(pair):
    def add_table(model, x):
        if model.table is None:
            model.table = torch.arange(32).sin()
        return x + model.table

    both = pair(seeded(lambda: Around(add_table)), on_rows)
    both.agree()
    assert torch.equal(both.fast.table, both.plain.table)
    both.agree()
    both.agree_on_change(lambda model: model.table.neg_())
    assert not regions(both)


@row("An operator that the backend refuses")
def test_a_refused_operator_divides_the_model(pair, backend):
    both = pair(seeded(lambda: Around(lambda _, x: x.as_strided((7, 32), (32, 1), 5))), on_rows)
    for _ in range(2):
        both.agree()
        assert regions(both) == ([] if backend == "eager" else ["first", "second"])


@row("An operator that the backend refuses")
def test_a_product_whose_size_depends_on_values(pair):
    def over_positive_rows(model, x):
        return x + model.first(x[x[:, 0] > 0]).sum(0)

    pair(seeded(lambda: Around(over_positive_rows)), on_rows, precision="fp32").agree()


@row("Sliced attention")
def test_sliced_attention(pair):
    unets = pair(models.unet, denoise)
    unets.do(lambda unet: unet.set_attention_slice("max")).agree()
    assert not accel.report(unets.fast)["model"].library_share


@row("Video autoencoders")
def test_a_causal_video_decoder(pair):
    sizes = dict(base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True])
    decode = torch.no_grad()(lambda model: model.decode(noise(1, 4, 2, 4, 4)).sample)
    both = pair(seeded(lambda: diffusers.AutoencoderKLWan(**sizes)), decode)
    both.most_moved = 2
    both.agree()
    assert not regions(both) and not accel.report(both.fast)["decoder"].library_share


@row("Depthwise convolutions, batched products and complex tables")
@pytest.mark.representative
def test_depthwise_convolutions_batched_products_and_complex_tables(pair):
    def mix(model, x):
        angles = torch.arange(16, dtype=torch.float64)
        pairs = torch.view_as_complex(x.double().unflatten(-1, (16, 2)))
        turned = torch.view_as_real(pairs * torch.polar(angles.cos(), angles)).flatten(1).float()
        return model.table(turned) @ (x.mT @ x)

    def make():
        model = Around(mix)
        model.table = nn.Sequential(
            nn.Unflatten(0, (1, 8)), nn.Conv1d(8, 8, 3, 1, 1, groups=8), nn.Flatten(0, 1)
        )
        return model

    both = pair(seeded(make), on_rows)
    both.agree()
    assert not regions(both) and not accel.report(both.fast)["model"].library_share


@row("Mixtures of experts")
def test_a_mixture_of_experts(pair):
    sizes = dict(num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=1)
    score = torch.no_grad()(lambda model: model(torch.arange(10)[None], use_cache=False).logits)
    both = pair(lambda: models.language_model("mixtral", **sizes), score)
    both.agree()
    assert not accel.report(both.fast)["model"].library_share


class Streaming(nn.Conv1d):
    last = None

    def forward(self, x):
        before = x[..., :2] if self.last is None else self.last
        self.last = x[..., -2:].clone()
        return super().forward(torch.cat([before, x], -1))


@row("A convolution that keeps frames between calls")
def test_a_layer_that_keeps_state_has_its_product_compiled(pair):
    def replace_weight(model):
        model[0].weight = nn.Parameter(torch.randn_like(model[0].weight))

    make = seeded(
        lambda: nn.Sequential(Streaming(16, 32, 3), nn.Tanh(), Streaming(32, 16, 3, bias=False))
    )
    both = pair(make, torch.no_grad()(lambda model: model(noise(1, 16, 10))))
    both.agree()
    both.agree_on_change()
    both.agree_on_change(replace_weight)
    assert regions(both) == ["0 (product)", "2 (product)"]
    assert not accel.report(both.fast)["model"].library_share


class Picking:
    def __call__(self, layer, x, **_):
        kept = x[:, x[0, :, 0] > 0]
        q, k, v = (each[:, None] for each in (layer.to_q(x), layer.to_k(kept), layer.to_v(kept)))
        return nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)


@row("Attention over keys that are picked by their values")
def test_attention_between_regions_is_compiled(pair):
    def make():
        layer = diffusers.models.attention_processor.Attention(32, heads=1, dim_head=32)
        layer.processor = Picking()
        return nn.Sequential(layer)

    both = pair(seeded(make), torch.no_grad()(lambda model, sign=1: model(noise(1, 21, 32) * sign)))
    both.agree()
    both.agree_on_change(sign=-1)
    assert regions(both) == ["0.to_q", "0.to_k", "0.to_v", "0 (attention)"]
    assert not accel.report(both.fast)["model"].library_share
