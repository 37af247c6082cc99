"""A plain model beside a compiled one, to which the same things are done."""

import copy
import re
from pathlib import Path

import numpy as np
import peft
import torch
from torch.utils._pytree import tree_leaves

import accel

# Relative L2 against the plain model. An action under test must move the result much further.
TOLERANCE = 1e-2
VISIBLE = 5 * TOLERANCE

_PAGE = Path(__file__).parents[2] / "docs" / "supported.md"
DOCUMENTED = dict(re.findall(r"^\| (.+?) \| (compiled|eager) \|", _PAGE.read_text(), re.MULTILINE))
IN_REGIONS = re.findall(r"^\| (.+?) \| compiled \| .*regions", _PAGE.read_text(), re.MULTILINE)


def distance(result, expected):
    assert type(result) is type(expected)
    if isinstance(result, np.ndarray):
        result, expected = torch.from_numpy(result), torch.from_numpy(expected)
    pairs = list(zip(tree_leaves(result), tree_leaves(expected), strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    errors = [(a.double() - b.double()).norm() / b.double().norm().clamp(1e-30) for a, b in pairs]
    return float(torch.stack(errors).max())


def draw(pipe, **arguments):
    """A picture centred on zero, so that its mean does not hide a difference."""
    defaults = dict(prompt="a cat", num_inference_steps=2, output_type="pt", guidance_scale=3.0)
    defaults["generator"] = torch.Generator().manual_seed(0)
    return pipe(**defaults | arguments).images * 2 - 1


def unet_inputs(batch=2, size=(16, 16), tokens=77):
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(batch, 4, *size, generator=generator)
    return sample, torch.tensor(500), torch.randn(batch, tokens, 32, generator=generator)


@torch.no_grad()
def denoise(unet, **arguments):
    sample, timestep, text = unet_inputs()
    defaults = dict(sample=sample.to(unet.dtype), encoder_hidden_states=text.to(unet.dtype))
    return unet(**defaults | dict(timestep=timestep) | arguments).sample


def lora_weights(model, prefix, targets, seed, **settings):
    """A LoRA's state dict, as `load_lora_weights` takes it."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False, **settings
        )
        adapted = peft.inject_adapter_in_model(config, copy.deepcopy(model))
    weights = peft.get_peft_model_state_dict(adapted)
    return {f"{prefix}.{name}": 2 * value for name, value in weights.items()}


class Pair:
    def __init__(self, make, run, backend, **settings):
        self.plain, self.run, self.backend = make(), run, backend
        self.fast = accel.compile(make(), backend, **settings)
        self.last = None
        self.precision = settings.get("precision", "auto")
        self.stepped_up = {}  # By component, where a test expects a higher precision.
        self.most_moved = 0

    def do(self, action):
        for model in (self.plain, self.fast):
            with torch.random.fork_rng():
                torch.manual_seed(1234)
                action(model)
        return self

    def agree(self, tolerance=TOLERANCE, **arguments):
        self.last = self.run(self.plain, **arguments)
        result = self.run(self.fast, **arguments)
        assert distance(result, self.last) < tolerance
        return result

    def agree_on_change(self, action=lambda model: None, **arguments):
        """Assert that a stale result would fail, and that ours does not."""
        before = self.last
        self.do(action).agree(**arguments)
        assert distance(self.last, before) > VISIBLE

    def count(self, field, component=None):
        records = accel.report(self.fast)
        return sum(
            getattr(records[name], field) for name in ([component] if component else records)
        )

    def loads(self, component=None):
        """Builds, counting those that an earlier test has left in the store."""
        return self.count("builds", component) + self.count("cache_hits", component)

    def assert_no_new_build(self, earlier_loads):
        """A plug-in that freezes its weights may build again."""
        assert self.backend not in ("tvm", "inductor", "ipex") or self.loads() == earlier_loads
