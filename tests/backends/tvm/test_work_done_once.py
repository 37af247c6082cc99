"""What depends on unchanged inputs is kept, and equal halves of a batch are computed once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import diffusers
import pytest
import torch
from accel_backends.tvm.cpu.runtime.templates import Templates
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import (
    NO_TEMPLATES,
    BuildContext,
    Built,
    Lambda,
    capture,
    compiler_for,
    eager,
    error,
)

WIDTH = 512


def denoiser() -> Lambda:
    def forward(queries, keys, x, text, angles):
        k, v = keys(text)[:, None].chunk(2, -1)
        q = (queries(x) * angles.cos())[:, None]
        return functional.scaled_dot_product_attention(q, k, v) + q

    return Lambda(forward, nn.Linear(32, 64), nn.Sequential(*wide(), nn.Linear(WIDTH, 128)))


def wide() -> list[nn.Module]:
    return [nn.Linear(WIDTH, WIDTH), nn.SiLU()]


def arguments(tokens: int = 12) -> list[torch.Tensor]:
    return [torch.randn(2, 10, 32), torch.randn(2, tokens, WIDTH), torch.randn(10, 64)]


def projects_text(built: Built, module: nn.Module, *inputs: torch.Tensor) -> bool:
    """Make one call, which must be right."""
    with torch.profiler.profile(record_shapes=True) as profile:
        (result,) = built(*inputs)
    assert error(result, eager(module, *inputs)[0]) < 2e-3
    return any("part1.0" in (x.kwinputs or {}).get("weights", "") for x in profile.events())


@pytest.mark.parametrize("target", [None, NO_TEMPLATES])
def test_a_prompt_is_projected_again_only_when_it_changes(harness, target):
    module, (x, text, angles) = denoiser(), arguments()
    built = harness.build(module, x, text, angles, precision="auto", target=target)
    assert projects_text(built, module, x, text, angles)
    assert not projects_text(built, module, x + 1, text.clone(), angles + 1)
    for edit in (text.numpy(), text.data, text):  # The first two leave its version as it was.
        edit[-1, -1, -1] += 9
        assert projects_text(built, module, x, text, angles)
        assert not projects_text(built, module, x, text, angles)
    module.part1[0].weight.data *= 2
    built.weights = {name: replace(each, version=1) for name, each in built.weights.items()}
    assert projects_text(built, module, x, text, angles)


def test_two_prompts_may_take_turns_and_older_ones_are_dropped(harness):
    module, compiler = denoiser(), compiler_for("auto")
    calls = [arguments(tokens) for tokens in (12, 12, 12, 13, 14)]
    builds = [harness.build(module, *each, compiler=compiler) for each in calls[2:]]
    for built in builds:
        built.weights = builds[0].weights
    order = [0, 1, 0, 1, 2, 1, 0, 3, 0, 3, 4, 0]
    found = [projects_text(builds[max(at - 2, 0)], module, *calls[at]) for at in order]
    assert list(map(int, found)) == [1, 1, 0, 0, 1, 0, 1, 1, 0, 0, 1, 1]


def test_a_result_that_was_in_doubt_is_not_kept(harness):
    x, text, angles = arguments()
    built = harness.check(denoiser(), x, text, angles, precision="auto")
    for _ in range(2):
        built(x, text * torch.inf, angles)
        assert built.doubted


def test_a_custom_operator_on_the_prompt_or_a_weight_runs_on_every_call(harness):
    gains = [1.0]

    @torch.library.custom_op("work_done_once::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * gains[-1]

    scaled.register_fake(torch.empty_like)
    module = Lambda(lambda model, x, text, angles: model(x, scaled(text), angles), denoiser())
    built = harness.check(module, *(inputs := arguments()), precision="auto")
    gains.append(9.0)
    assert error(built(*inputs)[0], eager(module, *inputs)[0]) < 2e-3
    module, x = Lambda(lambda weight, x: x + scaled(weight), torch.randn(8)), torch.randn(3, 8)
    built = harness.check(module, x)
    gains.append(-2.0)
    assert error(built(x)[0], eager(module, x)[0]) < 1e-6


def test_threads_with_prompts_of_their_own(harness):
    module, calls = denoiser(), [arguments() for _ in range(3)] * 6
    built = harness.build(module, *calls[0], precision="auto")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda each: built(*each)[0], calls))
    assert all(error(y, eager(module, *x)[0]) < 2e-3 for x, y in zip(calls, results, strict=True))


def test_a_concatenation_of_prompt_and_latents_is_filled_on_every_call(harness):
    def forward(first, second, x, text):
        early = first(text)
        return torch.cat([early, second(early), x], 1).sigmoid()

    module = Lambda(forward, nn.Sequential(*wide(), *wide()), nn.Sequential(*wide()))
    text = torch.randn(1, 12, WIDTH)
    built = harness.check(module, torch.randn(1, 17, WIDTH), text, precision="auto")
    assert built.program.plan.stages
    x = torch.randn(1, 17, WIDTH)
    assert error(built(x, text)[0], eager(module, x, text)[0]) < 2e-3


def test_a_unet_keeps_its_prompts_keys_and_halves_its_first_block(harness):
    """Its timestep comes first, and its first results lie in the last block's concatenations."""
    config = dict(block_out_channels=(256,), layers_per_block=1, cross_attention_dim=2048)
    config |= dict(down_block_types=["CrossAttnDownBlock2D"], up_block_types=["UpBlock2D"])
    unet = diffusers.UNet2DConditionModel(**config, mid_block_type=None)
    module = Lambda(lambda unet, t, text, x: unet(x, t, text).sample, unet)
    inputs = torch.tensor(5.0), torch.randn(2, 77, 2048), torch.randn(2, 4, 32, 32)
    plan, _ = compiler_for("auto").compiler.plan(
        BuildContext(capture(module, inputs)[0], harness.store)
    )
    sources = [[plan.buffers[number].at for number in stage.inputs] for stage in plan.stages]
    assert [1] in sources and not any(2 in each for each in sources)
    halvable = [x.attrs["symbol"].partition("_")[0] for x in plan.steps if "halvable" in x.attrs]
    assert halvable[:2] == ["Winograd"] * 2 and halvable.count("Attention") == 1


def test_equal_halves_of_a_batch_are_computed_once(harness, monkeypatch):
    def forward(conv, dense, x, shift, text):
        early = (conv(x) + shift).flatten(2).mT
        x = dense(early).unflatten(-1, (-1, 64)).transpose(1, 2)
        late = functional.scaled_dot_product_attention(x, x, x) + text
        # As in a skip connection, what lies between the rows of `early` has unequal halves.
        return torch.cat([early, late[:, 0]], -1).sigmoid()

    halved, first_half = [], Templates.first_half
    monkeypatch.setattr(Templates, "first_half", lambda *a: halved.append(a[1]) or first_half(*a))
    module = Lambda(forward, nn.Conv2d(128, 1024, 3, padding=1), nn.Linear(1024, 512))
    x, shift = (torch.randn(2, *size).repeat(2, 1, 1, 1) for size in ((128, 25, 23), (1024, 1, 1)))
    text = torch.randn(4, 1, 1, 64)
    built = harness.check(module, x, shift, text, precision="auto")
    assert {built.steps[at] for at in halved} == {"Winograd", "Gemm", "PackKeys", "Attention"}
    first, halved[:] = halved[:], []
    (shared,) = built(x, shift, text)
    assert halved == first
    for changed in (x, shift):
        saved, halved[:] = changed.clone(), []
        changed.numpy()[-1, -1, -1, -1] += 1
        (result,) = built(x, shift, text)
        assert not halved and torch.equal(result[:3], shared[:3])
        assert error(result, eager(module, x, shift, text)[0]) < 2e-3
        changed.copy_(saved)
