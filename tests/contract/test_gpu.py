"""The contract on a real GPU, for the tvm backend. `make gpu-check` runs these."""

import pytest
import torch
from accel_backends.tvm.cuda.runtime import driver

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, Pair, distance, draw, lora_weights, unet_inputs


def _capability():
    try:
        return driver.capability(0)
    except driver.DriverError:
        return 0


pytestmark = pytest.mark.skipif(_capability() < 80, reason="needs an NVIDIA GPU, 8.0 or later")
needs_torch_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU PyTorch")
OURS_ALONE = {"library_kernels": False}


def on_gpu(make, dtype=torch.float32):
    return lambda: make().to("cuda", dtype)


@torch.no_grad()
def denoise(unet, **sizes):
    sample, timestep, text = (x.to(unet.device) for x in unet_inputs(**sizes))
    return unet(sample.to(unet.dtype), timestep, text.to(unet.dtype)).sample


def compiled(make, run, **settings):
    pair = Pair(make, run, "tvm", strict=True, **settings)
    for _ in range(2):  # The second call launches what the first has recorded.
        pair.agree()
    assert pair.count("compiled_calls") > 0
    precisions = {record.precision for record in accel.report(pair.fast).values()}
    assert precisions == {settings.get("precision", "auto")}
    return pair


def test_a_pipeline_that_stays_on_the_cpu():
    pipes = compiled(models.stable_diffusion, draw, target="cuda")
    assert pipes.agree(prompt="a dog", height=48).device.type == "cpu"


@needs_torch_cuda
@pytest.mark.parametrize("options", [{}, OURS_ALONE, {"cuda_graphs": False}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_same_pictures_as_eager(dtype, options):
    pipes = compiled(on_gpu(models.stable_diffusion, dtype), draw, options=options)
    assert pipes.agree(num_images_per_prompt=2, width=48).is_cuda


@needs_torch_cuda
def test_sdxl_which_upcasts_its_vae():
    compiled(on_gpu(models.stable_diffusion_xl, torch.float16), draw)


@needs_torch_cuda
def test_precision_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    compiled(on_gpu(models.unet), denoise, precision="fp32").agree(tolerance=1e-4)


@needs_torch_cuda
def test_activations_beyond_fp16():
    def loud_vae():
        vae = models.vae()
        vae.decoder.conv_in.weight.data *= 1e6
        return vae.decoder

    latents = unet_inputs()[0].cuda()
    compiled(on_gpu(loud_vae), torch.no_grad()(lambda decoder: decoder(latents)))


@needs_torch_cuda
def test_a_lora_reaches_the_recorded_graphs():
    pipes = compiled(on_gpu(models.stable_diffusion), draw)
    weights = lora_weights(models.unet(), "unet", ["to_q", "to_v", "to_out.0", "conv1"], seed=1)
    loads = pipes.loads()
    pipes.agree_on_change(lambda pipe: pipe.load_lora_weights(dict(weights)))
    pipes.agree_on_change(lambda pipe: pipe.unload_lora_weights())
    pipes.assert_no_new_build(loads)


@needs_torch_cuda
def test_results_outlive_later_calls_and_sizes():
    unets = compiled(on_gpu(models.unet, torch.float16), denoise)
    first = denoise(unets.fast)
    kept = first.clone()
    unets.agree(size=(32, 24))
    unets.agree()
    assert torch.equal(first, kept)


@needs_torch_cuda
@torch.no_grad()
def test_work_joins_the_current_stream():
    unets = compiled(on_gpu(models.unet), denoise)
    sample, timestep, text = (x.cuda() for x in unet_inputs())
    late = torch.zeros_like(sample)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # Work on any other stream would read the zeros.
        result = unets.fast(late.copy_(sample), timestep, text).sample
        assert distance(result, unets.last) < TOLERANCE


@needs_torch_cuda
def test_a_model_that_moves_between_the_cpu_and_the_gpu():
    unets = compiled(models.unet, denoise)
    assert unets.do(lambda unet: unet.cuda()).agree().is_cuda
    assert not unets.do(lambda unet: unet.cpu()).agree().is_cuda
