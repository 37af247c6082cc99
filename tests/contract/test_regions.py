import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading

import accel
from tests.contract.pairs import distance

row = pytest.mark.row


def seeded(make):
    def made():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return make().eval()

    return made


@seeded
def wan():
    sizes = dict(num_attention_heads=2, attention_head_dim=24, text_dim=16, freq_dim=16, ffn_dim=64)
    return diffusers.WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, num_layers=3)


@torch.no_grad()
def four_steps(model):
    draw = torch.Generator().manual_seed(0)
    x, text = torch.randn(1, 4, 2, 8, 8, generator=draw), torch.randn(1, 5, 16, generator=draw)
    with model.cache_context("cond"):
        steps = [model(x * gain, torch.tensor([500]), text)[0] for gain in (1, 1.01, 1.02, -1)]
    model._reset_stateful_cache()
    return steps


@row("Use a step cache or group offload")
@pytest.mark.representative
@pytest.mark.parametrize("cache_first", [False, True])
def test_a_step_cache_skips_the_same_blocks(pair, cache_first):
    def cached(model):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
        return model

    models = pair(lambda: cached(wan()) if cache_first else wan(), four_steps)
    if not cache_first:
        models.do(cached)
    models.agree()
    record = accel.report(models.fast)["model"]
    assert {"blocks.0", "blocks.1", "blocks.2"} <= set(record.regions)
    assert list(record.divided) == [""]
    assert (record.library_share or 0) < 0.25
    with_cache = models.last
    models.do(lambda model: model.disable_cache()).agree()
    assert distance(with_cache[1], models.last[1]) > 0
    assert not accel.report(models.fast)["model"].regions


@row("Use a step cache or group offload")
def test_group_offload(pair):
    models = pair(wan, four_steps)
    models.do(lambda x: apply_group_offloading(x, "cpu", "cpu", num_blocks_per_group=1)).agree()
    assert "blocks.2" in accel.report(models.fast)["model"].regions


@row("A transformers pipeline")
def test_a_transformers_pipeline(pair):
    def make():
        return transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")

    pipes = pair(make, lambda pipe: pipe("A fine film.", return_tensors=True))
    pipes.most_moved = 2
    pipes.agree()
    assert not accel.report(accel.restore(pipes.fast))
