"""A layer that a short text does not give away must still give eager's result in a long one."""

import functools
import types

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import accel
from accel.errors import UnsupportedError
from accel.language import runner, symbolic
from tests import models

pytestmark = [
    pytest.mark.filterwarnings("error::accel.FallbackWarning"),
    pytest.mark.usefixtures("undivided"),
]
same = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)
IDS = torch.randint(3, 200, (3, 130), generator=torch.Generator().manual_seed(0))
FORM = ("input_ids",)


def write(model, ids=IDS):
    mask = torch.ones_like(ids)
    mask[-1, :2] = 0
    settings = dict(max_new_tokens=3, eos_token_id=None, return_dict_in_generate=True)
    return model.generate(ids, attention_mask=mask, **settings, output_logits=True).logits


def with_mlp(function):
    model = models.language_model()
    model.model.layers[0].mlp = models.Applying(function).eval()
    return model


def assert_eager(make, cause="run in steps"):
    model = accel.compile(make(), "eager")
    with pytest.warns(accel.FallbackWarning, match=cause) as caught:
        same(write(model), write(make()))
    assert (len(caught), accel.report(model)["model"].eager_calls) == (1, 3)


def assert_compiled(make):
    model = accel.compile(make(), "eager", strict=True)
    same(write(model), write(make()))
    assert accel.report(model)["model"].compiled_calls == 3


def edited(edit):
    def function(x):
        x = x.clone()
        edit(x)
        return x

    return function


def swallowing(x):
    try:
        return -x if x.shape[1] > 64 else x
    except BaseException:
        return x


def places(x):
    return torch.arange(x.shape[1])[:, None]


# With up to 48 tokens, each of these is the same whether it gets them at once or in steps.
HIDDEN = {
    "length": lambda x: -x if x.shape[1] > 64 else x,
    "one length": lambda x: -x if x.size(1) == 130 else x,
    "batch": lambda x: -x if len(x) > 2 else x,
    "size": lambda x: -x if x.numel() > 5000 else x,
    "swallowed": swallowing,
    "length as a value": lambda x: x * (1 + x.shape[1] // 64),
    "tail": edited(lambda x: x[:, 64:].neg_()),
    "head": lambda x: functional.pad(x[:, :64], (0, 0, 0, x.shape[1] - x[:, :64].shape[1])),
    "places": lambda x: x * (places(x) < 64),
    "shift": lambda x: x + functional.pad(x, (0, 0, 100, 0))[:, : x.shape[1]],
    "far convolution": lambda x: (
        functional.conv1d(x.mT, torch.ones(48, 1, 3), padding=100, dilation=100, groups=48).mT
    ),
}


@pytest.mark.parametrize("function", HIDDEN.values(), ids=HIDDEN)
def test_a_layer_that_differs_only_in_long_texts_runs_eagerly(function):
    assert_eager(lambda: with_mlp(function))


MIXING = {
    "roll": lambda x: x.roll(100, 1),
    "flat roll": lambda x: x.roll(100),
    "rows": lambda x: x.flip(0),
    "blocks": lambda x: functional.avg_pool1d(x.mT, 65, 1, 32).mT,
    "softmax": lambda x: x.softmax(1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "reshape": lambda x: x.reshape(x.shape[0], 48, -1).mT,
    "rows as tokens": lambda x: x.transpose(0, 1).reshape(x.shape),
    "two orders": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "product": lambda x: x @ x.mT @ x,
    "table": lambda x: x + torch.ones(4096, 48).cumsum(0)[: x.shape[1]],
    "gather": lambda x: torch.eye(2000).expand(200, -1, -1).gather(2, (x > 0).long()) * x,
    "triangle": lambda x: x.triu(-100),
    "pad and crop": lambda x: functional.pad(x, (0, 0, 100, -100)),
    "last token": edited(lambda x: x[:, -1].add_(1)),
    "group norm": lambda x: functional.group_norm(x.mT, 4).mT,
    "one token": lambda x: -x if x.shape[:2] == (1, 1) else x,
    "fill": lambda x: torch.full_like(x, x.shape[1]),
    "no code of its own": functools.partial(torch.cumsum, dim=1),
}


@pytest.mark.parametrize("function", MIXING.values(), ids=MIXING)
def test_symbols_alone_show_that_tokens_are_mixed(function):
    with pytest.raises(UnsupportedError, match="another result"):
        symbolic.require_tokenwise(with_mlp(function), FORM)


VECTOR = torch.linspace(-1, 1, 48)
ACTIVATIONS = (
    *(nn.ReLU(inplace=True), nn.GELU(), nn.SiLU(), nn.Mish(), nn.ELU(), nn.SELU(), nn.CELU()),
    *(nn.Softplus(), nn.Hardswish(), nn.Hardsigmoid(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU()),
    *(nn.LogSigmoid(), nn.Softsign(), nn.Softshrink(), nn.Hardshrink(), nn.Threshold(0, 0)),
)
TOKENWISE = {
    "steering": lambda x: x + 3 * VECTOR,
    "in place": edited(lambda x: (x.add_(VECTOR), x[..., :4].zero_(), x[:, :, 7].mul_(2))),
    "assignment": edited(lambda x: x.__setitem__((..., [1, 5]), 0)),
    "masked assignment": edited(lambda x: x.__setitem__(x < 0, 0)),
    "projection": lambda x: x - (x @ VECTOR)[..., None] * VECTOR,
    "einsum": lambda x: torch.einsum("bsc,cd->bsd", x, torch.eye(48)),
    "activations": nn.Sequential(*ACTIVATIONS, nn.Dropout(), nn.Softmax(-1)).eval(),
    "norms": nn.Sequential(nn.LayerNorm(48), nn.RMSNorm(48)),
    "own norm": lambda x: functional.normalize(x - x.mean(-1, True), dim=-1) / x.std(2, True, True),
    "flat": lambda x: functional.group_norm(x.reshape(-1, 48), 4).view_as(x),
    "batch norm": lambda x: functional.batch_norm(x.mT, VECTOR, VECTOR.exp()).mT,
    "heads": lambda x: (
        x.view(*x.shape[:2], 4, 12).transpose(1, 2).softmax(-1).movedim(1, 2).flatten(2)
    ),
    "gate": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1) * functional.glu(x).repeat(1, 1, 2),
    "top k": lambda x: torch.zeros_like(x).scatter(-1, x.topk(4).indices, x.topk(4).values),
    "experts": lambda x: torch.stack([x, x.tanh()], 2).sum(2) + x.new_ones(x.shape),
    "channels": lambda x: functional.pad(x.roll(5, -1).cumsum(-1)[..., 2:], (1, 1)),
    "1x1 convolution": lambda x: functional.conv1d(x.mT, torch.eye(48)[..., None]).mT,
    "whole slices": lambda x: x[:, :, :] + x[:, : x.shape[1]] + x[:, 0:],
    "sizes": lambda x: x * (x.numel() > 0 and x.shape[1] >= 1) + VECTOR.expand(x.shape),
    "unused": lambda x: (x.mean(), x)[1],
}


@pytest.mark.parametrize("function", TOKENWISE.values(), ids=TOKENWISE)
def test_a_tokenwise_layer_stays_compiled(function):
    assert_compiled(lambda: with_mlp(function))


def with_attention(change):
    """`change` edits the keyword arguments of a subclass, which then does as its base does."""

    class Attention(modeling_llama.LlamaAttention):
        def forward(self, **arguments):
            return super().forward(**arguments | change(types.SimpleNamespace(**arguments)))

    model = models.language_model()
    model.model.layers[0].self_attn.__class__ = Attention
    return model


def negated_if(condition):
    return lambda given: {"hidden_states": given.hidden_states * (-1 if condition(given) else 1)}


def narrow_mask(given):
    if given.attention_mask is None:
        return {}
    mask = given.attention_mask.clone()
    mask[..., 1:-64] = False
    return {"attention_mask": mask}


READING = {
    "the cache's length": negated_if(lambda given: 64 < given.cache.get_seq_length() < 1000),
    "the cache's keys": negated_if(
        lambda given: any(x.get_seq_length() > 64 for x in given.cache.layers)
    ),
    "the mask's length": negated_if(
        lambda given: given.attention_mask is not None and given.attention_mask.shape[-1] > 64
    ),
    "a narrower mask": narrow_mask,
}


@pytest.mark.parametrize("change", READING.values(), ids=READING)
def test_a_subclass_that_reads_the_length_of_the_past_runs_eagerly(change):
    assert_eager(lambda: with_attention(change))


def test_a_subclass_that_uses_position_ids_stays_compiled():
    def change(given):
        return {"hidden_states": given.hidden_states * (given.position_ids < 64)[..., None]}

    assert_compiled(lambda: with_attention(change))


@pytest.mark.parametrize("owner", [modeling_llama.LlamaMLP, modeling_llama.LlamaForCausalLM])
def test_a_patch_with_a_stock_name_is_seen(owner, monkeypatch):
    stock = owner.forward

    @functools.wraps(stock)
    def forward(self, x=None, **rest):
        if x is None:
            return stock(self, **rest | {"input_ids": rest["input_ids"].clamp(max=150)})
        return stock(self, -x if x.shape[1] > 64 else x)

    monkeypatch.setattr(owner, "forward", forward)
    assert_eager(models.language_model, "run in steps|`forward` of its own")


def test_a_stock_layer_in_the_wrong_place_is_seen():
    def make():
        model = models.language_model()
        model.model.layers[0].mlp = nn.ZeroPad2d((0, 0, 100, -100))
        return model

    with pytest.raises(UnsupportedError, match="mixes tokens"):
        symbolic.require_tokenwise(make(), FORM)


EXPERTS = dict(num_local_experts=4, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
STOCK = {
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS,
    "llama4_text": dict(EXPERTS, intermediate_size_mlp=80),
    "gptj": dict(rotary_dim=4),
    "opt": dict(ffn_dim=64, word_embed_proj_dim=48),
    **{kind: {} for kind in ("phi3", "olmo2", "cohere", "gpt_bigcode")},
}


@pytest.mark.parametrize("kind", STOCK)
def test_stock_architectures_stay_compiled(kind):
    assert_compiled(lambda: models.language_model(kind, **STOCK[kind]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_adapter_that_is_not_folded_stays_compiled(mode):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    with mode():
        assert_compiled(models.seeded(lambda: peft.get_peft_model(models.language_model(), config)))


def test_no_made_up_text_reaches_a_branch_with_side_effects():
    log = []

    def function(x):
        if x.shape[1] in (6, 8) or x.shape[1] > 1000:
            log.append(x.shape[1])
        return x

    assert_eager(lambda: with_mlp(function))
    assert log == []


def test_no_made_up_text_is_run_if_a_step_has_side_effects():
    state = {"lengths": []}
    model = with_mlp(lambda x: state["lengths"].append(x.shape[1]) or x)
    with pytest.warns(accel.FallbackWarning, match="changes"):
        write(accel.compile(model, "eager"))
    assert state == {"lengths": [130, 1, 1]}


def test_a_change_in_the_middle_of_a_text_is_tried_again():
    settings = {"mixes": False}

    def function(x):
        return x.roll(1, 0) if settings["mixes"] else x

    @torch.no_grad()
    def converse(model):
        settings["mixes"] = False
        cache = model(IDS, logits_to_keep=1).cache
        model(IDS[:, :1], cache=cache, logits_to_keep=1)
        settings["mixes"] = True
        return model(IDS[:, :1], cache=cache, logits_to_keep=1).logits

    with pytest.warns(accel.FallbackWarning, match="in `roll`"):
        same(converse(accel.compile(with_mlp(function), "eager")), converse(with_mlp(function)))


def test_a_warm_start_makes_no_trial(tmp_path, monkeypatch):
    def compiled():
        return accel.compile(models.language_model(), "eager", work_dir=tmp_path, strict=True)

    expected = write(compiled())
    monkeypatch.delattr(runner, "trial")
    same(write(compiled()), expected)
