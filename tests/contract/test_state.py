import contextlib

import pytest
import torch
from diffusers.models import attention_processor, resnet
from torch.nn import functional

from tests import models
from tests.contract.pairs import TOLERANCE, denoise, distance

row = pytest.mark.row
SETTINGS = {"gain": 1.0}
GAIN = 1.0


class Amplifying(attention_processor.AttnProcessor2_0):
    def __init__(self, gains):
        self.gains = gains

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        result = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)
        return result * self.gains[0] * GAIN * SETTINGS["gain"]


@row("Change Python state")
def test_freeu(unets):
    unets.agree_on_change(lambda unet: unet.enable_freeu(s1=0.2, s2=0.2, b1=3.0, b2=3.0))
    unets.agree_on_change(lambda unet: unet.enable_freeu(s1=0.9, s2=3.0, b1=1.2, b2=0.3))
    unets.agree_on_change(lambda unet: unet.disable_freeu())


@row("Change Python state")
def test_the_librarys_own_processors(unets):
    unets.do(lambda unet: unet.set_attn_processor(attention_processor.AttnProcessor())).agree()
    unets.do(lambda unet: unet.set_attention_slice("auto")).agree()


@row("Change Python state")
def test_a_processor_of_the_users_and_all_that_it_reads(unets, monkeypatch):
    gains = [8.0]
    unets.agree_on_change(lambda unet: unet.set_attn_processor(Amplifying(gains)))
    gains[0] = torch.tensor(-8.0)
    unets.agree_on_change()
    gains[0].data.neg_()
    unets.agree_on_change()
    monkeypatch.setitem(SETTINGS, "gain", -1.0)
    unets.agree_on_change()
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    unets.agree_on_change()


@row("Change Python state")
def test_fused_projections_keep_their_own_weights(unets):
    def scale_values(unet):
        for name, parameter in unet.named_parameters():
            if "to_qkv" in name or "to_kv" in name:
                parameter.data *= 4

    unets.do(lambda unet: unet.fuse_qkv_projections()).agree()
    unets.agree_on_change(scale_values)
    unets.agree_on_change(lambda unet: unet.unfuse_qkv_projections())


@row("Change Python state")
def test_seamless_padding_and_a_changed_config(unets):
    def wrap_around(unet):
        for layer in unet.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"

    unets.agree_on_change(wrap_around)
    unets.agree_on_change(lambda unet: unet.register_to_config(center_input_sample=True))


@row("Change Python state")
def test_vae_tiling_and_slicing(pair):
    latents = torch.randn(2, 4, 24, 16, generator=torch.Generator().manual_seed(0))
    vaes = pair(models.vae, torch.no_grad()(lambda vae: vae.decode(latents).sample))
    vaes.agree()
    vaes.agree_on_change(lambda vae: vae.enable_tiling())
    vaes.do(lambda vae: vae.enable_slicing()).agree()
    vaes.agree_on_change(lambda vae: vae.disable_tiling())


@row("Patch a class or a function of a library")
def test_patched_classes_and_functions(unets, monkeypatch):
    forward, attend = resnet.ResnetBlock2D.forward, functional.scaled_dot_product_attention
    monkeypatch.setattr(resnet.ResnetBlock2D, "forward", lambda *a, **k: forward(*a, **k) * 0.3)
    unets.agree_on_change()
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k) * 9
    )
    unets.agree_on_change()
    monkeypatch.setattr(functional, "silu", functional.elu)
    unets.agree_on_change()
    monkeypatch.undo()
    unets.agree_on_change()


@contextlib.contextmanager
def high_matmul_precision():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@row("Call under autocast, `inference_mode` or another matmul precision")
@pytest.mark.representative
def test_ambient_state(unets):
    exact = unets.last
    for ambient in (torch.inference_mode(), high_matmul_precision(), torch.device("cpu")):
        with ambient:
            unets.agree()
    with torch.autocast("cpu", torch.bfloat16):
        eager, result = denoise(unets.plain), denoise(unets.fast)
    assert result.dtype == eager.dtype == torch.bfloat16
    assert distance(result.float(), exact) < distance(eager.float(), exact) + TOLERANCE
    assert unets.agree().dtype == torch.float32


@row("Call under autocast, `inference_mode` or another matmul precision")
def test_a_first_call_under_inference_mode_leaves_the_model_trainable(pair, tmp_path):
    models.unet().save_pretrained(tmp_path)
    unets = pair(lambda: type(models.unet()).from_pretrained(tmp_path), denoise)
    with torch.inference_mode():
        unets.agree()
    assert not unets.agree().is_inference()
    assert not any(parameter.is_inference() for parameter in unets.fast.parameters())
