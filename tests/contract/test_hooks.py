import accelerate
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, denoise, distance, draw, unet_inputs

row = pytest.mark.row
pytestmark = pytest.mark.filterwarnings("ignore::accel.FallbackWarning")


def assert_compiled_again(pair):
    eager_calls = pair.count("eager_calls")
    pair.agree_on_change()
    assert pair.count("eager_calls") == eager_calls
    assert not accel.report(pair.fast)["model"].divided


@row("Hook or patch an inner layer")
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.representative
def test_an_inner_hook_runs_on_every_call(unets, register):
    seen, handles = [], []

    def negate(module, inputs, output=None):
        seen.append(module)
        return -(inputs[0] if output is None else output)

    unets.do(lambda unet: handles.append(getattr(unet.conv_in, register)(negate)))
    unets.agree_on_change()
    unets.agree()
    assert seen.count(unets.fast.conv_in) == 2
    record = accel.report(unets.fast)["model"]
    assert record.divided == {"": "the layer conv_in has a forward hook"}
    assert {"conv_in", "mid_block", "conv_out"} <= set(record.regions)
    for handle in handles:
        handle.remove()
    assert_compiled_again(unets)


@row("Hook or patch an inner layer")
def test_a_patched_inner_forward(unets):
    def patch(unet):
        unet.conv_in.unpatched = forward = unet.conv_in.forward
        unet.conv_in.forward = lambda x: -forward(x)

    unets.agree_on_change(patch)
    unets.do(lambda unet: setattr(unet.conv_in, "forward", vars(unet.conv_in).pop("unpatched")))
    assert_compiled_again(unets)


@row("Register a global forward hook")
def test_a_global_hook(unets):
    def negate(module, inputs, output):
        return -output if isinstance(module, torch.nn.GroupNorm) else output

    with torch.nn.modules.module.register_module_forward_hook(negate):
        unets.agree_on_change()
    assert_compiled_again(unets)


@row("Hook a component itself, or use model CPU offload")
def test_hooks_and_patches_around_a_component(unets):
    def wrap(unet):
        forward = unet.forward
        unet.forward = lambda sample, **rest: forward(-sample, **rest)

    unets.agree_on_change(
        lambda unet: unet.register_forward_hook(lambda _, __, out: type(out)(-out.sample))
    )
    unets.agree_on_change(wrap)
    assert unets.count("compiled_calls") == 3
    accel.restore(unets.fast)
    assert torch.equal(denoise(unets.fast), unets.last)


@row("Hook a component itself, or use model CPU offload")
@pytest.mark.parametrize("offload_first", [False, True])
def test_model_offload(pair, offload_first):
    def offload(pipe):
        pipe.enable_model_cpu_offload(device="cpu")
        return pipe

    prepare = offload if offload_first else lambda pipe: pipe
    pipes = pair(lambda: prepare(models.stable_diffusion()), draw)
    pipes.agree()
    pipes.do(offload).agree()
    pipes.do(lambda pipe: pipe.remove_all_hooks()).agree()
    assert pipes.count("compiled_calls", "unet") == 6


@row("Use sequential CPU offload")
def test_sequential_offload(pipes):
    # What `enable_sequential_cpu_offload` does, which itself fails on a machine with no GPU.
    pipes.do(lambda pipe: accelerate.cpu_offload(pipe.unet, "cpu", offload_buffers=True)).agree()
    assert "offloaded" in accel.report(pipes.fast)["unet"].reason


class Recording(AttnProcessor2_0):
    def __init__(self, keep):
        self.keep, self.maps, self.steps = keep, [], 0

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        result = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)
        if self.keep:
            self.maps.append(result)
        else:
            self.steps += 1
        return result * (self.steps + 1)


@row("Use a processor that keeps attention maps or counts steps")
@pytest.mark.parametrize("keep", [True, False])
def test_a_processor_with_side_effects(unets, keep):
    unets.do(lambda unet: unet.set_attn_processor(Recording(keep)))
    for _ in range(3):
        unets.agree()
    plain, fast = (next(iter(x.attn_processors.values())) for x in (unets.plain, unets.fast))
    assert (fast.steps, len(fast.maps)) == (plain.steps, len(plain.maps)) != (0, 0)
    assert not keep or distance(fast.maps, plain.maps) < TOLERANCE
    assert any(name.endswith("attn1.to_q") for name in accel.report(unets.fast)["model"].regions)
    unets.do(lambda unet: unet.set_attn_processor(AttnProcessor2_0())).agree()


@row("Record gradients, or train")
@pytest.mark.parametrize("frozen", [True, False])
def test_gradients(unets, frozen):
    def gradient(unet):
        sample, *rest = unet_inputs()
        source = sample.requires_grad_() if frozen else unet.conv_in.weight
        return torch.autograd.grad(unet(sample, *rest).sample.square().sum(), source)

    unets.do(lambda unet: unet.requires_grad_(not frozen).train(not frozen))
    assert distance(gradient(unets.fast), gradient(unets.plain)) < 1e-6


@row("Draw random numbers, as dropout does in training")
def test_dropout_in_training_draws_the_same_numbers(pair):
    def run(unet):
        torch.manual_seed(0)
        return denoise(unet), torch.rand(1)

    unets = pair(lambda: models.unet(dropout=0.5), run)
    unets.agree()
    unets.agree_on_change(lambda unet: unet.train())
