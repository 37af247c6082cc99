"""The contract on a GPU. `make gpu-check` runs these, and so does a bundle.

Where PyTorch cannot see the GPU, as on the simulator, the models stay on the CPU.
"""

import gc

import pytest
import torch
from accel_backends.tvm.cuda.runtime import driver
from torch import nn

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, Pair, distance, draw, lora_weights, unet_inputs


def _capability():
    try:
        return driver.capability(0)
    except driver.DriverError:
        return 0


pytestmark = pytest.mark.skipif(_capability() < 75, reason="needs an NVIDIA GPU, 7.5 or later")
needs_torch_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU PyTorch")
DEVICE, TARGET = ("cuda", None) if torch.cuda.is_available() else ("cpu", "cuda")
OURS_ALONE = {"library_kernels": False}


def on_gpu(make, dtype=torch.float32):
    return lambda: make().to(DEVICE, dtype)


@torch.no_grad()
def denoise(unet, **sizes):
    sample, timestep, text = (x.to(unet.device) for x in unet_inputs(**sizes))
    return unet(sample.to(unet.dtype), timestep, text.to(unet.dtype)).sample


def compiled(make, run, backend="tvm", **settings):
    pair = Pair(make, run, backend, **dict(strict=True, target=TARGET) | settings)
    for _ in range(2):  # The second call launches what the first has recorded.
        pair.agree()
    assert pair.count("compiled_calls") > 0
    precisions = {record.precision for record in accel.report(pair.fast).values()}
    assert precisions == {settings.get("precision", "auto")}
    return pair


def test_a_pipeline_that_stays_on_the_cpu():
    pipes = compiled(models.stable_diffusion, draw, target="cuda")
    assert pipes.agree(prompt="a dog", height=48).device.type == "cpu"


@pytest.mark.parametrize("options", [{}, OURS_ALONE, {"cuda_graphs": False}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_same_pictures_as_eager(dtype, options):
    pipes = compiled(on_gpu(models.stable_diffusion, dtype), draw, options=options)
    assert pipes.agree(num_images_per_prompt=2, width=48).device.type == DEVICE


def test_sdxl_which_upcasts_its_vae():
    compiled(on_gpu(models.stable_diffusion_xl, torch.float16), draw)


def test_precision_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    compiled(on_gpu(models.unet), denoise, precision="fp32").agree(tolerance=1e-4)


def test_activations_beyond_fp16():
    def loud_vae():
        vae = models.vae()
        vae.decoder.conv_in.weight.data *= 1e6
        return vae.decoder

    latents = unet_inputs()[0].to(DEVICE)
    compiled(on_gpu(loud_vae), torch.no_grad()(lambda decoder: decoder(latents)))


def test_a_lora_reaches_the_recorded_graphs():
    pipes = compiled(on_gpu(models.stable_diffusion), draw)
    weights = lora_weights(models.unet(), "unet", ["to_q", "to_v", "to_out.0", "conv1"], seed=1)
    loads = pipes.loads()
    pipes.agree_on_change(lambda pipe: pipe.load_lora_weights(dict(weights)))
    pipes.agree_on_change(lambda pipe: pipe.unload_lora_weights())
    pipes.assert_no_new_build(loads)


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


def stack():
    """Its weights are large enough to be read in place, and its sums long enough to be split."""
    torch.manual_seed(0)
    layers = nn.Linear(520, 128), nn.LayerNorm(128), nn.SiLU(), nn.Linear(128, 520)
    return nn.Sequential(*layers).eval()


@torch.no_grad()
def multiply(model, rows=5):
    x = torch.randn(rows, 520, generator=torch.Generator().manual_seed(0))
    return model(x.to(model[0].weight))


def test_a_stack_of_layers():
    compiled(on_gpu(stack, torch.float16), multiply)


@pytest.mark.parametrize("name", ["tvm", pytest.param("inductor", marks=needs_torch_cuda)])
def test_a_graph_outlives_the_others(name):
    """PyTorch frees a stream's cuBLAS workspace with any graph that was recorded on it."""
    kept, dropped = (compiled(on_gpu(stack, torch.float16), multiply, name) for _ in range(2))
    for _ in range(2):
        kept.agree(rows=70)
    accel.restore(dropped.fast)
    torch.cuda.empty_cache()
    kept.agree()


@needs_torch_cuda
@pytest.mark.parametrize("name", ["tvm", "inductor", "auto"])
def test_a_model_that_leaves_the_gpu_leaves_nothing_behind(name):
    def allocated():
        torch._C._cuda_clearCublasWorkspaces()  # Eager's own.
        return torch.cuda.memory_allocated()

    gc.collect()
    model, earlier = accel.compile(stack().half(), name, strict=True), allocated()
    for _ in range(2):
        model.cuda()
        assert distance(multiply(model), multiply(stack().half().cuda())) < TOLERANCE
        assert multiply(model).is_cuda
        model.cpu()
        assert allocated() <= earlier


def test_a_language_model_that_stays_on_the_cpu():
    @torch.no_grad()
    def two_steps(model):
        first = model(torch.arange(3, 9)[None])
        return model(torch.tensor([[5]]), past_key_values=first.past_key_values).logits

    compiled(models.language_model, two_steps, target="cuda")
