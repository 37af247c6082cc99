from unittest import mock

import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn

import accel
from accel.guard import versions
from tests import models, quantised
from tests.contract import small
from tests.contract.pairs import distance

pytestmark = pytest.mark.row("Load quantised weights, with or without a LoRA")


def transformer(quantise, dtype=torch.float32):
    sizes = dict(num_attention_heads=2, attention_head_dim=32, axes_dims_rope=(8, 12, 12))
    sizes |= dict(in_channels=32, joint_attention_dim=32, pooled_projection_dim=32)
    make = models.seeded(diffusers.FluxTransformer2DModel)
    model = make(num_layers=0, num_single_layers=1, **sizes).to(dtype).eval()
    quantise(model)
    return model


@torch.no_grad()
def step(model, dtype=torch.float32, **arguments):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 24, 32), (1, 8, 32), (1, 32)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    places = torch.arange(72.0).view(24, 3), torch.zeros(8, 3)
    return model(*tensors, torch.tensor([0.5]), *places, **arguments).sample


def add_lora(model):
    config = peft.LoraConfig(r=4, lora_alpha=64, target_modules=["to_v"], init_lora_weights=False)
    model.add_adapter(config)
    model.requires_grad_(False).eval()


@pytest.fixture
def pair(pair, backend):
    if backend != "tvm":
        pytest.skip("only tvm speeds up quantised weights")
    return pair


@pytest.mark.parametrize("kind", ["gguf", "int4", "fp8"])
def test_in_bf16(pair, kind):
    def make():
        return transformer(getattr(quantised, kind), torch.bfloat16)

    models = pair(make, lambda model: step(model, torch.bfloat16))
    models.agree(3e-2)
    assert [x.dtype for x in models.fast.parameters()] == [x.dtype for x in make().parameters()]


@pytest.mark.parametrize("kind", ["gguf", "int8", "fp8"])
def test_a_lora_on_top(pair, kind):
    def make():
        model = transformer(
            lambda model: None if kind == "fp8" else getattr(quantised, kind)(model)
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            add_lora(model)
        if kind == "fp8":
            quantised.fp8(model)
        return model

    models = pair(make, step)
    models.agree()
    loads = models.loads()
    models.agree_on_change(joint_attention_kwargs={"scale": -1.0})
    models.assert_no_new_build(loads)


WRITES = {
    "gguf": lambda weight: weight.as_tensor()[:, 2:18].bitwise_not_(),
    "int8": lambda weight: weight.qdata.neg_(),
    "int4": lambda weight: weight.scale_and_zero.neg_(),
    "int4_in_bytes": lambda weight: weight.scale.neg_(),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_is_noticed(pair, kind):
    def make():
        model = models.seeded(lambda: nn.Sequential(nn.Linear(64, 80), nn.Linear(80, 48)))()
        getattr(quantised, kind)(model)
        return model.requires_grad_(False)

    both = pair(make, lambda model: model(torch.linspace(-1, 1, 640).view(10, 64)))
    both.agree()
    both.agree_on_change(lambda model: WRITES[kind](model[0].weight))


def llama():
    return models.language_model(hidden_size=64, intermediate_size=96, head_dim=16)


@torch.no_grad()
def decode(model):
    """The logits of three tokens, fed one at a time."""
    first, *later = torch.arange(3, 11)[None].split([5, 1, 1, 1], 1)
    cache = model(first, use_cache=True, logits_to_keep=1).cache
    return [model(token, cache=cache, use_cache=True).logits for token in later]


def test_a_saved_language_model_decodes_from_narrow_weights_under_a_lora(pair, tmp_path):
    from accel_backends.tvm.cpu.runtime.narrow import Narrow

    ao, load = pytest.importorskip("torchao.quantization"), transformers.AutoModelForCausalLM
    llama().save_pretrained(tmp_path / "plain")
    config = transformers.TorchAoConfig(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    narrow = load.from_pretrained(tmp_path / "plain", quantization_config=config)
    narrow.save_pretrained(tmp_path / "narrow")

    def make():
        model = load.from_pretrained(tmp_path / "narrow")
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return models.seeded(lambda: peft.get_peft_model(model, config))().eval()

    both = pair(make, decode)
    with mock.patch.object(Narrow, "_make", autospec=True, side_effect=Narrow._make) as made:
        both.agree(2e-3)
    names = {name for call in made.call_args_list for name in call.args[0]._names}
    assert len(names) == 2 * 7  # Every layer but the head, which transformers leaves as it is.


def test_what_transformers_dequantises_is_not_hashed_for_each_token(pair, tmp_path):
    gguf = pytest.importorskip("gguf")
    from benchmarks.peers.llama_cpp import convert

    convert(llama(), tmp_path / "llama.gguf", gguf.GGMLQuantizationType.Q4_0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    both = pair(lambda: load(tmp_path, gguf_file="llama.gguf"), decode)
    both.agree(2e-3)
    assert all(map(versions.known_hash, both.fast.parameters()))
    both.agree_on_change(lambda model: model.model.norm.weight.data.neg_())


def test_other_layers_see_the_stored_weight(pair):
    class Curious(nn.Sequential):
        def forward(self, x):
            return self[0](x) * self[0].weight.element_size()

    def make():
        model = models.seeded(lambda: Curious(nn.Linear(48, 64)))()
        diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
        return model

    pair(make, small.run).agree()


def test_a_backend_that_would_keep_decoded_copies_says_so(tmp_path):
    plain = transformer(quantised.fp8)
    model = accel.compile(transformer(quantised.fp8), "inductor", work_dir=tmp_path)
    with pytest.warns(accel.FallbackWarning, match='quantised, which needs backend="tvm"'):
        assert distance(step(model), step(plain)) == 0
