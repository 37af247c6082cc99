"""precision="int8" on the tvm backend, with layers wide enough to get it."""

import functools
import json

import peft
import pytest
import torch
from diffusers.models.attention import FeedForward

import accel
from accel.dispatch.check import TOLERANCES
from tests import models
from tests.contract.conftest import AVAILABLE
from tests.contract.pairs import Pair, distance

pytestmark = pytest.mark.skipif("tvm" not in AVAILABLE, reason="needs TVM")
WIDTH, LIMIT = 128, TOLERANCES["int8"]
ROWS = torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))


@models.seeded
def wide():
    return FeedForward(WIDTH, mult=1)


@torch.no_grad()
def run(model):
    return model(ROWS)


def assert_ran_in_int8(model):
    record = accel.report(model)["model"]
    if record.library_share:
        pytest.skip("the kernel templates need AVX2")
    assert (record.backend, record.precision, record.eager_calls) == ("tvm", "int8", 0)
    for build in record.artifacts:
        steps = json.loads((build / "plan.json").read_bytes())["steps"]
        assert "int8" in {step["attrs"].get("arithmetic") for step in steps}


def test_the_automatic_choice_follows_a_lora_with_no_new_build():
    pair = Pair(wide, run, "auto", precision="int8", strict=True)
    pair.agree(LIMIT)
    before, loads = pair.last, pair.loads()
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["proj"], init_lora_weights=False)
    pair.do(lambda model: peft.inject_adapter_in_model(config, model).eval()).agree(LIMIT)
    assert distance(pair.last, before) > 5 * LIMIT and pair.loads() == loads
    assert_ran_in_int8(pair.fast)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_language_model_scores_its_text_as_eager_does(beams):
    sizes = dict(hidden_size=WIDTH, intermediate_size=WIDTH, head_dim=32, initializer_range=0.03)
    make = functools.partial(models.language_model, **sizes)
    fast = accel.compile(make(), "tvm", precision="int8", strict=True)
    prompt = torch.arange(3, 12)[None]
    settings = dict(num_beams=beams, max_new_tokens=6, eos_token_id=None)
    output = fast.generate(prompt, **settings, return_dict_in_generate=True, output_logits=True)
    # A close call may go to another token, so eager reads the text that was written.
    with torch.no_grad():
        expected = make()(output.sequences).logits[0, prompt.shape[1] - 1 : -1]
    sources = output.beam_indices[0] if beams > 1 else [0] * len(expected)
    logits = torch.stack([step[beam] for step, beam in zip(output.logits, sources, strict=True)])
    assert distance(logits, expected) < LIMIT
    assert_ran_in_int8(fast)
