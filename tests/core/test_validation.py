import diffusers
import pytest
import torch

import accel
from accel.support import memory
from accel.tools import validation
from tests import models
from tests.contract import small

IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    ("make", "example", "message"),
    [
        (models.stable_diffusion, {"num_inference_steps": 1000}, "at most 999 steps"),
        (models.flux, {"num_inference_steps": 10**12}, "at most 10000 steps"),
        (
            models.stable_diffusion,
            {"num_inference_steps": 0},
            "num_inference_steps is out of range",
        ),
        (models.stable_diffusion, {"width": -8, "height": 8}, "width is out of range"),
        (models.stable_diffusion, {"width": 10**6, "height": 10**6}, "out of memory"),
        (
            models.stable_diffusion,
            {"prompt": ["a"] * 99, "num_images_per_prompt": 10**7},
            "990000000 at",
        ),
        (models.ddpm, {"batch_size": 10**400}, "batch_size is out of range"),
        (models.language_model, {"input_ids": IDS, "max_new_tokens": 10**12}, "fewer tokens"),
        (models.language_model, {"input_ids": IDS.expand(10**12, -1)}, "smaller batch"),
        (small.make, {"input": torch.ones(48).expand(10**12, -1)}, "out of memory"),
    ],
)
def test_profile_refuses_an_absurd_example(make, example, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.profile(make(), example=example)


def test_profile_refuses_what_eager_has_no_room_for(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 2**30)
    outer = models.Applying(lambda x: x[:, None] * x)
    with pytest.raises(accel.AccelError, match=r"needs about 46\d\d\.\d GiB"):
        accel.profile(outer, example={"x": torch.ones(2**20)})


def test_an_absurd_point_of_a_sweep_is_a_row_and_alone_an_error():
    pipe, example = models.ddpm(), {"num_inference_steps": 1}
    sweep = {"batch_size": [10**12, 1]}
    results = accel.benchmark(pipe, "eager", example=example, sweep=sweep, repeats=1)
    assert [row.status for row in results.rows] == ["out of memory", "skipped", "ok", "ok"]
    with pytest.raises(accel.AccelError, match="at most 1000 steps"):
        accel.benchmark(pipe, [], example={"num_inference_steps": 1001})


@pytest.mark.parametrize(
    "kind", ["DDIMScheduler", "PNDMScheduler", "EulerDiscreteScheduler", "LCMScheduler"]
)
def test_the_most_steps_are_those_that_the_scheduler_takes(kind):
    scheduler = getattr(diffusers, kind).from_config(models.ddim().config)
    pipe, state = models.stable_diffusion(scheduler=scheduler), torch.get_rng_state()
    most = {"EulerDiscreteScheduler": 10_000, "LCMScheduler": 50}.get(kind, 999)
    validation.require_sensible(pipe, {"num_inference_steps": min(most, 1000)})
    with pytest.raises(accel.AccelError, match=f"at most {most} steps"):
        validation.require_sensible(pipe, {"num_inference_steps": most + 1})
    assert scheduler.num_inference_steps is None and torch.equal(torch.get_rng_state(), state)
