import copy

import pytest
import torch
from torch import nn

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, VISIBLE, denoise, distance, draw

row = pytest.mark.row


def swap_two_tensors(unet):
    first, second = (block.conv2.weight for block in unet.up_blocks[1].resnets)
    first.data, second.data = second.data, first.data


def replace_parameter(unet):
    unet.conv_in.weight = nn.Parameter(torch.randn_like(unet.conv_in.weight))


def write_in_inference_mode(unet):
    with torch.inference_mode():
        unet.conv_out.weight.data.neg_()


def step_an_optimiser(unet):
    for parameter in unet.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(unet.parameters(), lr=0.02, fused=True).step()


CHANGES = [
    lambda unet: unet.load_state_dict(models.unet(seed=1).state_dict()),
    lambda unet: unet.load_state_dict(models.unet(seed=2).state_dict(), assign=True),
    lambda unet: unet.conv_in.weight.data.mul_(-1),
    lambda unet: unet.conv_out.bias.data[1:2].add_(1),
    lambda unet: unet.conv_out.weight.data.transpose(2, 3).normal_(std=0.1),
    lambda unet: setattr(unet.conv_out.weight, "data", unet.conv_out.weight.data.transpose(2, 3)),
    lambda unet: unet.state_dict()["conv_norm_out.weight"].neg_(),
    lambda unet: setattr(unet, "conv_out", nn.Conv2d(32, 4, 3, padding=1).eval()),
    swap_two_tensors,
    replace_parameter,
    write_in_inference_mode,
    step_an_optimiser,
]


@row("Change weights")
@pytest.mark.representative
def test_new_values_are_used_and_build_nothing(unets):
    loads = unets.loads()
    for change in CHANGES:
        unets.agree_on_change(change)
    unets.assert_no_new_build(loads)


@row("Change weights")
@pytest.mark.parametrize("origin", ["torch", "numpy", "shared memory", "checkpoint"])
@pytest.mark.representative
def test_writes_through_an_array_that_was_taken_earlier(pair, origin, tmp_path):
    models.unet().save_pretrained(tmp_path)
    arrays = {}

    def make():
        unet = models.unet().from_pretrained(tmp_path) if origin == "checkpoint" else models.unet()
        weight = unet.conv_out.weight
        if origin == "numpy":
            arrays[unet] = weight.detach().numpy().copy()
            weight.data = torch.from_numpy(arrays[unet])
        else:
            arrays[unet] = (
                (weight.share_memory_() if "shared" in origin else weight).detach().numpy()
            )
        return unet

    unets = pair(make, denoise)
    unets.agree()
    for _ in range(2):
        unets.agree_on_change(lambda unet: arrays[unet].__imul__(-1))


@row("Change weights")
def test_weights_loaded_from_a_file_can_change_and_the_file_does_not(pair, tmp_path):
    models.unet().save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    saved = file.read_bytes()
    unets = pair(lambda: type(models.unet()).from_pretrained(tmp_path), denoise)
    unets.agree()
    unets.agree_on_change(CHANGES[2])
    assert file.read_bytes() == saved


@row("Change weights")
def test_two_compiled_models_that_share_a_layer_both_see_a_write(unets, backend):
    other = models.unet(seed=1)
    other.conv_out = unets.fast.conv_out
    before = denoise(accel.compile(other, backend, strict=True))
    unets.agree_on_change(lambda unet: unet.conv_out.weight.data.neg_())
    result = denoise(other)
    assert distance(result, before) > VISIBLE
    assert distance(result, denoise(accel.restore(other))) < TOLERANCE


@row("Change weights")
@pytest.mark.parametrize("through_data", [False, True])
def test_a_tensor_that_an_equal_one_has_replaced_no_longer_matters(pair, through_data):
    encoders = pair(models.clip, torch.no_grad()(lambda clip: clip(torch.arange(77)[None])[0]))
    encoders.agree()
    old = encoders.fast.state_dict()
    if through_data:
        for parameter in encoders.fast.parameters():
            parameter.data = parameter.data.clone()
    else:
        encoders.fast.load_state_dict(copy.deepcopy(old), assign=True)
    encoders.agree()
    for tensor in old.values():
        tensor.neg_()
    encoders.agree()


@row("Change weights")
def test_a_layer_of_another_shape_or_kind(unets):
    unets.agree_on_change(lambda unet: setattr(unet, "conv_out", nn.Conv2d(32, 4, 1)))
    unets.agree_on_change(lambda unet: setattr(unet, "conv_act", nn.Tanh()))


@row("Change dtype")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_to_another_dtype_and_back(pair, dtype):
    def make():
        return nn.Sequential(nn.Embedding.from_pretrained(torch.eye(8).cumsum(0)), nn.Softmax(-1))

    tables = pair(make, torch.no_grad()(lambda model: model(torch.arange(8))))
    tables.agree()
    assert tables.do(lambda model: model.to(dtype)).agree().dtype == dtype
    assert tables.do(lambda model: model.float()).agree().dtype == torch.float32


@row("Change dtype")
def test_a_unet_to_fp16_and_back(unets):
    assert unets.do(lambda unet: unet.to(torch.float16)).agree().dtype == torch.float16
    unets.do(lambda unet: unet.to(torch.float32, memory_format=torch.channels_last)).agree()


@row("Load another checkpoint of the same architecture")
def test_another_checkpoint_over_a_warm_store(pipes, pair, tmp_path):
    models.stable_diffusion(seed=1).save_pretrained(tmp_path)
    others = pair(lambda: type(pipes.plain).from_pretrained(tmp_path), draw)
    assert distance(others.agree(), pipes.last) > VISIBLE
    assert others.backend != "tvm" or others.count("builds") == 0
