import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import diffusers
import psutil
import pytest
import torch
from torch import nn

import accel
from accel.dispatch.builds import LOADED_BUILDS
from tests import models
from tests.contract import small
from tests.contract.pairs import TOLERANCE, denoise, distance, draw, unet_inputs

row = pytest.mark.row


def use_scheduler(cls, **settings):
    return lambda pipe: setattr(
        pipe, "scheduler", cls.from_config(models.ddim().config, **settings)
    )


@row("Keep or edit a result")
@pytest.mark.representative
def test_a_result_outlives_the_next_call_and_can_be_edited(unets):
    first = unets.agree()
    kept = first.clone()
    second = unets.agree(timestep=3)
    assert torch.equal(first, kept)
    first.zero_(), second.zero_()
    assert torch.equal(unets.agree(), kept)


@row("Keep or edit a result")
def test_pndm_keeps_earlier_results(pipes):
    pipes.do(use_scheduler(diffusers.PNDMScheduler, skip_prk_steps=True))
    pipes.agree(guidance_scale=1.0, num_inference_steps=6)


@row("Use a generator or the global seed")
@pytest.mark.parametrize("inpaint", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_the_random_stream_is_untouched(pair, inpaint, own_generator):
    cls = (
        diffusers.StableDiffusionInpaintPipeline
        if inpaint
        else diffusers.StableDiffusionImg2ImgPipeline
    )
    images = dict(image=models.photo()) | (dict(mask_image=models.photo(1)) if inpaint else {})

    def run(pipe):
        torch.manual_seed(7)
        generator = torch.Generator().manual_seed(8) if own_generator else None
        picture = draw(pipe, generator=generator, num_inference_steps=3, eta=1.0, **images)
        return picture, torch.rand(4), torch.rand(4, generator=generator)

    pair(functools.partial(models.stable_diffusion, cls), run).agree()


@row("Pass zeros, huge values or values that overflow fp16")
@pytest.mark.parametrize("factor", [0.0, 1e-20, 1e4, 1e12])
def test_inputs_of_any_magnitude(pair, factor):
    def run(vae, factor):
        latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
        return vae.decoder(latents * factor)

    vaes = pair(models.vae, torch.no_grad()(run))
    vaes.agree(factor=1.0)
    assert vaes.agree(factor=factor).isfinite().all()


@row("Pass zeros, huge values or values that overflow fp16")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_activations_that_overflow_fp16(pair, backend, dtype):
    def make():
        vae = models.vae()
        vae.decoder.conv_in.weight.data *= 1e5
        return vae.half().to(dtype)

    latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0)).half()
    with torch.no_grad():
        exact = make().float().decoder(latents.float())
        assert make().float().decoder.conv_in(latents.float()).abs().max() > 65504
        vaes = pair(make, None)
        result = vaes.fast.decoder(latents.to(dtype))
    if (backend, dtype) == ("eager", torch.float16):  # The others compute in fp32 anyway.
        vaes.stepped_up["decoder"] = "fp32"
    assert distance(result.float(), exact) < TOLERANCE


@row("Change scheduler")
def test_one_build_serves_every_timestep(pipes):
    for change in (
        use_scheduler(diffusers.PNDMScheduler, skip_prk_steps=True),
        use_scheduler(diffusers.EulerDiscreteScheduler, timestep_spacing="linspace"),
        use_scheduler(diffusers.EulerDiscreteScheduler, use_karras_sigmas=True),
        use_scheduler(diffusers.DPMSolverMultistepScheduler, use_karras_sigmas=True),
    ):
        pipes.do(change).agree(num_inference_steps=5)
    assert pipes.loads("unet") == 1


@row("Change scheduler")
@pytest.mark.parametrize("make", [models.unet, lambda: models.ddpm().unet], ids=["sd", "ddpm"])
def test_timesteps_of_every_type(pair, make):
    def run(unet, timestep):
        sample, _, text = unet_inputs()
        rest = [text] if isinstance(unet, diffusers.UNet2DConditionModel) else []
        return unet(sample[:, : unet.config.in_channels], timestep, *rest).sample

    unets = pair(make, torch.no_grad()(run), precision="fp32")
    for timestep in (500, 0, 20.5, torch.tensor(7), torch.tensor(7.5, dtype=torch.float64)):
        unets.agree(1e-4, timestep=timestep)
    assert unets.loads() == 1


LAYOUTS = {
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "sliced": lambda x: torch.stack([x, -x], -1)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "misaligned": lambda x: torch.cat([torch.zeros(1), x.flatten()])[1:].view_as(x),
}


@row("Pass strided, expanded or misaligned inputs")
@pytest.mark.representative
def test_layouts(unets):
    sample, _, text = unet_inputs()
    for lay_out in LAYOUTS.values():
        given = lay_out(sample)
        before = given.clone()
        unets.agree(sample=given, encoder_hidden_states=lay_out(text))
        assert torch.equal(given, before)
    assert unets.loads() == 1


@row("Change size, batch, guidance or prompt length")
@pytest.mark.parametrize(
    "arguments",
    [
        dict(width=40, height=56, latents=torch.ones(1, 4, 27, 19).cumsum(2).sin()),
        dict(num_images_per_prompt=2),
        dict(prompt=["a", "b", "c"], guidance_scale=1.0),
        dict(prompt=None, prompt_embeds=unet_inputs(1, tokens=154)[2], guidance_scale=1.0),
    ],
    ids=["odd size", "batch 2", "batch 3 unguided", "154 tokens"],
)
def test_shapes(pipes, arguments):
    pipes.agree(**arguments)
    loads = pipes.loads()
    pipes.agree()
    assert pipes.loads() == loads


@row("Change size, batch, guidance or prompt length")
def test_memory_stays_bounded_over_many_sizes(pair):
    @models.seeded
    def make():
        return nn.Sequential(nn.Linear(2048, 4096), nn.SiLU(), nn.Linear(4096, 2048))  # 64 MiB

    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    layers = pair(make, torch.no_grad()(lambda model, rows: model(torch.ones(rows, 2048))))
    layers.agree(rows=100)
    before = resident()
    for rows in range(101, 121):
        layers.agree(rows=rows)
    assert resident() - before < 128 * 2**20  # Twenty packed copies would be 640 MiB.
    builds = accel.model.swap.handler_of(layers.fast)._builds._builds
    assert len(builds) == LOADED_BUILDS


@row("Change size, batch, guidance or prompt length")
def test_going_round_many_sizes_keeps_their_builds(pair):
    layers, sizes = pair(small.make, small.run), range(6, 6 + 2 * LOADED_BUILDS)
    loads = []
    for _ in range(4):
        for rows in sizes:
            layers.agree(rows=rows)
        loads.append(layers.loads())
    assert loads[-1] == loads[-2] <= 3 * len(sizes)


@row("Call from several threads")
def test_threads_that_race_to_build_and_to_run(pair):
    unets = pair(models.unet, denoise)
    calls = [dict(timestep=t, sample=unet_inputs(size=(8 + t % 2 * 8, 16))[0]) for t in range(12)]
    expected = [denoise(unets.plain, **call) for call in calls]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda call: denoise(unets.fast, **call), calls, timeout=300))
    assert distance(results, expected) < TOLERANCE
    assert (unets.count("compiled_calls"), unets.loads()) == (12, 2)


@row("Call from several threads")
def test_one_component_runs_while_another_is_traced(pipes, pair):
    vaes = pair(models.vae, torch.no_grad()(lambda vae: vae.decoder(torch.ones(1, 4, 9, 11))))
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(vaes.agree)
        while not building.done():
            assert distance(draw(pipes.fast), pipes.last) < TOLERANCE
        building.result()
