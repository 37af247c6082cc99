import copy
import functools

import peft
import pytest
import torch

from tests import models
from tests.contract.pairs import denoise, draw, lora_weights

row = pytest.mark.row
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv_shortcut", "proj_in"]


def load_lora(name, seed):
    weights = lora_weights(models.unet(), "unet", LAYERS, seed)
    weights |= lora_weights(models.clip(), "text_encoder", ["q_proj", "v_proj", "fc2"], seed)
    return lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name=name)


@row("Load, scale, fuse, unfuse, switch or unload a LoRA")
@pytest.mark.representative
def test_a_lora_through_its_whole_life(pipes):
    loads = pipes.loads()
    pipes.agree_on_change(load_lora("a", 1))
    pipes.agree_on_change(lambda pipe: pipe.set_adapters("a", 0.4))
    pipes.agree_on_change(cross_attention_kwargs={"scale": 2.0})
    pipes.agree_on_change()
    pipes.agree_on_change(lambda pipe: pipe.fuse_lora(lora_scale=2.0))
    pipes.do(lambda pipe: pipe.unfuse_lora()).agree()
    pipes.do(load_lora("b", 2))
    for name in "bab":
        pipes.agree_on_change(lambda pipe, name=name: pipe.set_adapters(name))
    pipes.agree_on_change(lambda pipe: pipe.set_adapters(["a", "b"], [0.7, {"unet": {"up": 0.1}}]))
    pipes.agree_on_change(lambda pipe: pipe.disable_lora())
    pipes.agree_on_change(lambda pipe: pipe.enable_lora())
    pipes.agree_on_change(lambda pipe: pipe.delete_adapters("a"))
    pipes.agree_on_change(lambda pipe: pipe.unload_lora_weights())
    pipes.assert_no_new_build(loads)


@row("Load, scale, fuse, unfuse, switch or unload a LoRA")
def test_a_lora_edited_in_place_and_a_scale_of_zero(pipes):
    def negate(pipe):
        for name, parameter in pipe.unet.named_parameters():
            if "lora_B" in name:
                parameter.data *= -1

    pipes.agree_on_change(load_lora("a", 1))
    pipes.agree_on_change(negate)
    pipes.agree_on_change(lambda pipe: pipe.set_adapters("a", 0.3))
    pipes.agree_on_change(cross_attention_kwargs={"scale": 0})
    pipes.agree_on_change()  # diffusers has now reset the scale to 1.


@row("Load, scale, fuse, unfuse, switch or unload a LoRA")
def test_a_lora_on_a_transformer(pair):
    pipes = pair(models.flux, functools.partial(draw, height=32, width=32, max_sequence_length=16))
    pipes.agree()
    loads, layers = pipes.loads(), ["to_q", "to_v", "proj_out", "x_embedder"]
    weights = lora_weights(pipes.plain.transformer, "transformer", layers, seed=1)
    pipes.agree_on_change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights)))
    pipes.agree_on_change(joint_attention_kwargs={"scale": 0.3})
    pipes.assert_no_new_build(loads)


@row("Load, scale, fuse, unfuse, switch or unload a LoRA")
def test_a_peft_model_around_the_unet(pipes):
    def wrap(pipe):
        config = peft.LoraConfig(target_modules=["conv1"], init_lora_weights=False, lora_alpha=32)
        pipe.unet = peft.get_peft_model(pipe.unet, config).eval()

    loads = pipes.loads()
    pipes.agree_on_change(wrap)
    assert pipes.count("compiled_calls", "unet") == 4
    pipes.assert_no_new_build(loads)


@row("Use DoRA or another PEFT adapter")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["conv1"], init_lora_weights=False, use_dora=True, r=2),
        peft.LoHaConfig(target_modules=["conv1"], init_weights=False, r=2, alpha=200),
    ],
    ids=["dora", "loha"],
)
def test_adapters_that_are_not_folded(unets, config):
    unets.agree_on_change(lambda unet: peft.inject_adapter_in_model(config, unet).eval())
    loads = unets.loads()
    unets.agree_on_change(cross_attention_kwargs={"scale": 0.3})
    unets.assert_no_new_build(loads)


@row("Use DoRA or another PEFT adapter")
def test_a_scale_passed_by_the_users_own_wrapper(pair):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unet, self.strength, self.dtype = models.unet(), 1.0, torch.float32

        def forward(self, **arguments):
            return self.unet(**arguments, cross_attention_kwargs={"scale": self.strength})

    config = peft.LoraConfig(target_modules=["conv1"], init_lora_weights=False, lora_alpha=32)
    wrappers = pair(Wrapper, denoise).do(lambda model: model.unet.add_adapter(config))
    wrappers.agree()
    wrappers.agree_on_change(lambda model: setattr(model, "strength", 0.2))


def ip_adapter():
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator)
    projection = {"proj.weight": random(4 * 32, 16), "proj.bias": random(4 * 32)}
    projection |= {"norm.weight": torch.ones(32), "norm.bias": torch.zeros(32)}
    crosses = [name for name in models.unet().attn_processors if "attn2" in name]
    layers = {
        f"{2 * number + 1}.to_{part}_ip.weight": random(64, 32) / 2
        for number in range(len(crosses))
        for part in "kv"
    }
    return {"image_proj": projection, "ip_adapter": layers}


@row("Load an IP-Adapter and change its scale")
def test_ip_adapter(pipes):
    def load(pipe):
        pipe.load_ip_adapter(ip_adapter(), subfolder="", weight_name="", image_encoder_folder=None)

    embeds = [torch.randn(2, 1, 16, generator=torch.Generator().manual_seed(0))]
    pipes.run = functools.partial(draw, ip_adapter_image_embeds=embeds)
    pipes.agree_on_change(load)
    loads = pipes.loads()
    pipes.agree_on_change(lambda pipe: pipe.set_ip_adapter_scale(0.4))
    pipes.agree_on_change(lambda pipe: pipe.set_ip_adapter_scale(2))
    pipes.assert_no_new_build(loads)
    pipes.agree_on_change(lambda pipe: pipe.set_ip_adapter_scale(0.0))
    pipes.agree_on_change(lambda pipe: pipe.set_ip_adapter_scale(0.7))
    pipes.run = draw
    pipes.agree_on_change(lambda pipe: pipe.unload_ip_adapter())
