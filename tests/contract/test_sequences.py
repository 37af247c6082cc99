"""Random sequences of the things that people do, compared with eager after each."""

import copy
import random

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

import accel
from tests import models
from tests.contract.pairs import Pair, draw
from tests.contract.test_adapters import load_lora
from tests.contract.test_calls import use_scheduler

STEPS = 12


def adapters(pipe):
    return pipe.get_list_adapters().get("unet", [])


def add_lora(pair, rng):
    pair.do(lambda pipe: pipe.unfuse_lora())
    pair.do(load_lora(f"lora{rng.getrandbits(32)}", rng.randrange(3)))


def choose_loras(pair, rng):
    if names := adapters(pair.plain):
        chosen = rng.sample(names, rng.randint(1, len(names)))
        scales = [rng.uniform(0.1, 1) for _ in chosen]
        pair.do(lambda pipe: pipe.set_adapters(chosen, scales))


def change_loras(pair, rng):
    if adapters(pair.plain):
        name = rng.choice(["fuse_lora", "unfuse_lora", "unload_lora_weights"])
        pair.do(lambda pipe: getattr(pipe, name)())


def write_a_weight(pair, rng):
    name, factor = rng.choice(["unet", "vae", "text_encoder"]), rng.uniform(-1.5, 1.5)
    index = rng.randrange(len(list(getattr(pair.plain, name).parameters())))
    pair.do(lambda pipe: list(getattr(pipe, name).parameters())[index].data.mul_(factor))


def load_a_checkpoint(pair, rng):
    weights = models.vae(seed=rng.randrange(3)).state_dict()
    pair.do(lambda pipe: pipe.vae.load_state_dict(weights))


def toggle_freeu(pair, rng):
    on = rng.random() < 0.5
    pair.do(lambda pipe: pipe.enable_freeu(0.2, 0.2, 3.0, 3.0) if on else pipe.disable_freeu())


def set_processor(pair, rng):
    cls = rng.choice([AttnProcessor, AttnProcessor2_0])
    pair.do(lambda pipe: pipe.unet.set_attn_processor(cls()))


def set_scheduler(pair, rng):
    pair.do(use_scheduler(rng.choice([diffusers.EulerDiscreteScheduler, diffusers.DDIMScheduler])))


def hook_for_one_call(pair, rng):
    handles = []
    pair.do(lambda p: handles.append(p.unet.conv_in.register_forward_hook(lambda *call: -call[2])))
    pair.agree()
    assert accel.report(pair.fast)["unet"].regions
    for handle in handles:
        handle.remove()


def carry_on_with_a_copy(pair, rng):
    pair.plain, pair.fast = copy.deepcopy(pair.plain), copy.deepcopy(pair.fast)


ACTIONS = [
    *(add_lora, choose_loras, change_loras, write_a_weight) * 2,
    *(load_a_checkpoint, toggle_freeu, set_processor, set_scheduler),
    *(hook_for_one_call, carry_on_with_a_copy),
]
CALLS = [
    {},
    {},
    dict(prompt="a dog", guidance_scale=1.0),
    dict(cross_attention_kwargs={"scale": 0.5}),
]


@pytest.mark.filterwarnings("ignore:Already")
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_actions_matches_eager(backend, seed):
    rng, pair = random.Random(seed), Pair(models.stable_diffusion, draw, backend)
    for _ in range(STEPS):
        action = rng.choice(ACTIONS)
        print(action.__name__)
        action(pair, rng)
        compiled, eager = pair.count("compiled_calls"), pair.count("eager_calls")
        with torch.inference_mode(rng.random() < 0.3):
            pair.agree(**rng.choice(CALLS))
        assert pair.count("compiled_calls") > compiled
        assert pair.count("eager_calls") == eager
