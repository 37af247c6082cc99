"""Kinds of layers and of state that today's models are made of."""

import diffusers
import pytest
import torch
from torch import nn

import accel
from tests.contract.test_regions import seeded

row = pytest.mark.row


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def regions(models):
    return [name for record in accel.report(models.fast).values() for name in record.regions]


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

    models = pair(seeded(make), torch.no_grad()(lambda model: model(noise(2, 16, 20))))
    models.agree()
    loads = models.loads()
    # Weights that have been checked get no eager call, which would set `weight` by itself.
    for by in (2, 0.5):
        models.agree_on_change(scale(by))
        torch.testing.assert_close(models.fast[0].weight, models.plain[0].weight)
    models.assert_no_new_build(loads)
    assert not regions(models)


@row("Layers under `weight_norm`")
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_an_audio_decoder(pair):
    sizes = dict(encoder_hidden_size=16, decoder_channels=16, decoder_input_channels=16)
    make = seeded(
        lambda: diffusers.AutoencoderOobleck(
            **sizes, downsampling_ratios=[2], channel_multiples=[1]
        )
    )
    models = pair(make, torch.no_grad()(lambda model: model.decode(noise(1, 16, 24)).sample))
    models.agree()
    assert not regions(models)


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

    models = pair(seeded(lambda: Around(add_table)), on_rows)
    models.agree()
    assert torch.equal(models.fast.table, models.plain.table)
    models.agree()
    models.agree_on_change(lambda model: model.table.neg_())
    assert not regions(models)


@row("An operator that the backend refuses")
def test_a_refused_operator_divides_the_model(pair, backend):
    models = pair(seeded(lambda: Around(lambda _, x: x.as_strided((7, 32), (32, 1), 5))), on_rows)
    for _ in range(2):
        models.agree()
        assert regions(models) == ([] if backend == "eager" else ["first", "second"])
