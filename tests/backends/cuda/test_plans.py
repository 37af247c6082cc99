"""What the passes decide for a GPU. None of this needs NVRTC."""

import pytest
import torch
from accel_backends.tvm.cuda.kernels.gemm import TILES
from accel_backends.tvm.cuda.sites import AttentionSite, ProductSite
from torch import nn
from torch.nn import functional

from accel.errors import UnsupportedError
from tests.backends.cuda.harness import plan_of, randn_fp16
from tests.backends.tvm.harness import Lambda, side_by_side
from tests.backends.tvm.models import Block, picture, spelled_out_attention


def decisions(state) -> list[tuple[str, str]]:
    return [
        ((site.product if isinstance(site, ProductSite) else site.head).arithmetic, site.dtypes[-1])
        for site in state.sites
    ]


def test_an_fp16_model_computes_and_stores_in_fp16():
    plan, state = plan_of(Block(32).half(), picture().half())
    assert set(decisions(state)) == {("fp16", "float16")}
    assert all(step.op == "kernel" for step in plan.steps)


def test_an_fp32_model_keeps_its_residual_stream_in_fp32():
    stem, conv, qkv, attention, gated, up = decisions(plan_of(Block(32), picture())[1])
    assert stem == up == ("tf32", "float32")
    assert conv == gated == ("fp16", "float32")
    assert qkv == attention == ("fp16", "float16")


def test_precision_fp32_rounds_nothing_and_tries_no_library_kernel():
    plan, state = plan_of(Block(32).half(), picture().half(), precision="fp32")
    assert set(decisions(state)) == {("fp32", "float32")}
    assert not any(step.attrs.get("library") for step in plan.steps)


def test_the_angles_of_a_timestep_are_not_rounded():
    module = Lambda(lambda f, t, rates: f((t * rates).sin().half()), nn.Linear(8, 8)).half()
    plan, _ = plan_of(module, torch.rand(2, 1), torch.rand(8))
    assert plan.buffers[plan.steps[0].out.buffer].dtype == "float32"


def test_a_head_that_no_template_fits_is_left_to_pytorch():
    module = Lambda(functional.scaled_dot_product_attention)
    plan, _ = plan_of(module, *(randn_fp16(1, 2, 5, 12) for _ in range(3)))
    assert "nn.attention" in [step.op for step in plan.steps] and plan.library_share == 1


def test_only_a_window_in_time_is_left_to_pytorch():
    layers = [nn.Conv1d(8, 8, 3), nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Conv3d(8, 8, 1)]
    inputs = [randn_fp16(1, 8, *[5] * rank) for rank in (1, 2, 3, 3)]
    plan, state = plan_of(side_by_side([*layers, nn.Conv3d(8, 8, 3)]).half(), *inputs)
    assert len(state.sites) == len(layers)
    assert [step.op for step in plan.steps if step.op != "kernel"] == ["nn.conv3d"]


def test_attention_that_is_spelled_out_gets_the_kernel():
    plan, state = plan_of(
        Lambda(spelled_out_attention), *randn_fp16(3, 1, 2, 24, 16), randn_fp16(24, 24)
    )
    assert [type(site) for site in state.sites] == [AttentionSite] and plan.library_share == 0


def test_rows_that_are_not_aligned_are_copied_first():
    def function(f, g, x):
        return g(torch.cat([x[..., :4], f(x[..., 4:20]), x[..., :4]], -1))

    plan, _ = plan_of(
        Lambda(function, nn.Linear(16, 8), nn.Linear(16, 8)).half(), randn_fp16(2, 3, 24)
    )
    products = [step for step in plan.steps if step.attrs["symbol"].startswith("Gemm")]
    assert len(products) == 2
    assert all(view.offset % 8 == 0 for step in products for view in (*step.args, step.out))


def test_a_tensor_past_32_bit_indices_is_refused():
    with pytest.raises(UnsupportedError, match=r"2\*\*31 elements"):
        plan_of(Lambda(lambda a, b: a * b), torch.ones(2**16, 1), torch.ones(1, 2**15))


def test_each_site_lists_its_schedules_with_the_default_first():
    for site in plan_of(Block(32).half(), picture().half())[1].sites:
        space = site.space()
        assert len(space) == (9 if isinstance(site, AttentionSite) else len(TILES))
        assert site.launch(space[0]) == site.launch()
        assert len({site.launch(choice).symbol for choice in space}) == len(space)
        assert site.accepts(space[-1]) and not site.accepts({**space[0], "rows": 7})
