"""A model that moves. PyTorch copies a tensor to "cpu:0", which here stands for another device."""

import copy
import gc
import pickle

import pytest
import torch
from accelerate import cpu_offload_with_hook
from torch import nn

import accel
from accel.guard import versions
from tests.backends.cuda.harness import RTX_3070, in_fp32, randn_fp16
from tests.backends.tvm.harness import TOLERANCE, error

ELSEWHERE = "cpu:0"


def layers():
    return nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24)).half().requires_grad_(False)


@pytest.fixture
def without_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.regions
@pytest.mark.parametrize("in_regions", [False, True])
def test_offloading_frees_the_gpu_and_hashes_nothing(
    gpu, monkeypatch, without_collection, in_regions
):
    model, x = layers(), randn_fp16(5, 24)
    if in_regions:
        model[0].register_forward_hook(lambda *_: None)
    expected = in_fp32(model, x)[0]
    accel.compile(model, "tvm", RTX_3070, strict=True)(x)
    assert bool(accel.report(model)["model"].regions) == in_regions
    assert gpu.allocations and model.to("cpu") and gpu.allocations  # It has not moved.

    monkeypatch.setattr(versions, "_hash", lambda *_: pytest.fail("a weight was hashed again"))
    model, _ = cpu_offload_with_hook(model, ELSEWHERE)  # It moves the model for each call.
    for _ in range(2):
        assert error(model(x), expected) < TOLERANCE["auto"] and gpu.allocations
        model.to(ELSEWHERE)
        assert not gpu.allocations
        assert not [each for each in gpu.objects.values() if isinstance(each, tuple | list | str)]


@pytest.mark.parametrize("when", ["before", "after", "cast", "emptied"])
def test_a_change_around_a_move_is_seen(when):
    model, x = accel.compile(layers().float(), "eager", strict=True), torch.randn(5, 24)
    model(x)
    earlier = versions.version(model[0].weight).hashed
    if when == "before":
        model[0].weight.data += 1
    if when == "emptied":
        model.to_empty(device=ELSEWHERE)
    else:
        model.to(ELSEWHERE, torch.half if when == "cast" else None)
    if when == "after":
        model[0].weight.data += 1
    assert versions.known_hash(model[0].weight) is None
    assert when == "emptied" or versions.version(model[0].weight).hashed != earlier


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_moves_on_its_own(copied):
    model = accel.compile(layers(), "eager")
    assert copied(model).float()[0].weight.dtype != model[0].weight.dtype
