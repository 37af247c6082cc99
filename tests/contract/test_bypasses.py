"""Whatever is done to a compiled model, a call runs compiled or is counted, with one warning."""

import contextlib
import copy
import functools
import gc
import pickle
import warnings
import weakref

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from torch import nn

import accel
from tests import models
from tests.contract import small

pytestmark = pytest.mark.filterwarnings("error::accel.FallbackWarning")
same = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def counts(model):
    records = accel.report(model).values()
    return sum(r.compiled_calls for r in records), sum(r.eager_calls for r in records)


@contextlib.contextmanager
def counted(model, compiled=0, eager=0, reason=""):
    before = counts(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert counts(model) == (before[0] + compiled, before[1] + eager)
    ours = [str(each.message) for each in caught if each.category is accel.FallbackWarning]
    assert [reason in message for message in ours] == [True] * bool(eager), ours


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def hook(name):
    return lambda m: HookRegistry.check_if_exists_or_initialize(m).register_hook(Doubling(), name)


def unhook(name):
    return lambda model: model._diffusers_hook.remove_hook(name)


def offload(model):
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())


def delete(model):
    vars(model).pop("forward", None)


def replace(model):
    model.forward = lambda x: -type(model).forward(model, x)


def rebind(model):
    model.forward = type(model).forward.__get__(model)


def compile(model):
    accel.compile(model, "eager")


def take_over(model):
    model.compile(backend="eager")


def take_over_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def mixed_precision(model):
    """What `Accelerator.prepare` does."""
    model.forward = torch.autocast("cpu", enabled=False)(model.forward.__func__).__get__(model)


SEQUENCES = {
    "deleted": ([compile, delete], None),
    "rebound": ([compile, rebind], None),
    "replaced": ([compile, replace], "accel's place"),
    "replaced, deleted": ([compile, replace, small.run, delete], None),
    "replaced, compiled again": ([compile, replace, compile], "accel's place"),
    "replaced before, deleted": ([replace, compile, delete], None),
    "its function is wrapped": ([compile, mixed_precision], "accel's place"),
    "hooked": ([compile, hook("a")], None),
    "hooked, unhooked": ([compile, hook("a"), unhook("a")], None),
    "hooked before": ([hook("a"), compile], None),
    "hooked before, unhooked": ([hook("a"), compile, unhook("a")], None),
    "the inner hook goes": ([hook("a"), compile, hook("b"), unhook("a")], None),
    "both hooks go": ([hook("a"), compile, hook("b"), unhook("a"), unhook("b")], None),
    "offloaded, deleted": ([offload, compile, delete], None),
    "deleted, offloaded": ([compile, delete, offload], None),
    "offloaded, removed": ([offload, compile, accelerate.hooks.remove_hook_from_module], None),
    "module.compile": ([compile, take_over], "torch.compile"),
    "module.compile before": ([take_over, compile], "torch.compile"),
    "module.compile, deleted": ([compile, take_over, delete], "torch.compile"),
    "torch.compile of forward": ([compile, take_over_forward], "torch.compile"),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize(("actions", "reason"), SEQUENCES.values(), ids=SEQUENCES)
def test_what_is_done_to_forward(actions, reason):
    plain, fast = small.make(), small.make()
    with warnings.catch_warnings(action="ignore"):
        for action in actions:
            action(fast)
            if action not in (compile, take_over, take_over_forward):
                action(plain)
    with counted(fast, *((0, 3) if reason else (3, 0)), reason):
        for _ in range(3):
            same(small.run(fast), small.run(plain))
    same(small.run(accel.restore(fast)), small.run(plain))
    assert not {*accel.model.swap.ADDED} & {*vars(fast)}


def test_a_forward_that_is_put_back_is_compiled():
    model = accel.compile(small.make(), "eager")
    saved = model.forward
    del model.forward
    with counted(model, compiled=2):
        small.run(model)
        model.forward = saved
        same(small.run(model), small.run(small.make()))


def test_a_forward_that_was_kept_keeps_its_patch_and_is_counted():
    model = small.make()
    replace(model)
    kept = accel.compile(model, "eager").forward
    del model.forward
    with counted(model, compiled=1, eager=1):
        same(small.run(model), -small.run(kept))


def test_a_call_inside_a_larger_graph_is_counted_and_does_not_break_it():
    for wrap in (lambda model: model, lambda model: lambda x: model(x)):
        model = accel.compile(small.make(), "eager")
        traced = torch.compile(wrap(model), backend="eager", fullgraph=True)
        with counted(model, eager=1, reason="torch.compile"):
            same(small.run(traced), small.run(small.make()))


def test_strict_refuses_a_forward_that_goes_round_accel():
    model = accel.compile(small.make(), "eager", strict=True)
    replace(model)
    with pytest.raises(accel.AccelError, match="accel's place"):
        small.run(model)


def test_copies_of_a_hooked_model():
    model = accel.compile(small.make(), "eager")
    offload(model)
    duplicate = copy.deepcopy(model)
    with counted(model), counted(duplicate, compiled=2):
        same(small.run(duplicate), small.run(small.make()))
        del duplicate.forward
        same(small.run(duplicate), small.run(small.make()))


@models.seeded
def video_transformer():
    return diffusers.CogVideoXTransformer3DModel(
        *(2, 8, 4, 4),
        time_embed_dim=8,
        text_embed_dim=8,
        num_layers=2,
        sample_width=4,
        sample_height=4,
        sample_frames=1,
        max_text_seq_length=4,
    )


@torch.no_grad()
def denoise(model):
    generator = torch.Generator().manual_seed(0)
    video, text = (torch.randn(size, generator=generator) for size in [(2, 1, 4, 4, 4), (2, 4, 8)])
    with model.cache_context("cond", timestep=500):
        return model(video, text, torch.tensor([500, 500])).sample


CACHES = {
    "faster": lambda: diffusers.FasterCacheConfig(
        spatial_attention_block_skip_range=2, tensor_format="BFCHW"
    ),
    "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=0.2),
    "pyramid": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2
    ),
}


@pytest.mark.parametrize("cached_first", [False, True])
@pytest.mark.parametrize("config", CACHES.values(), ids=CACHES)
def test_a_step_cache_comes_and_goes(config, cached_first):
    plain, fast = video_transformer(), video_transformer()
    actions = [compile, lambda model: model.enable_cache(config())]
    for action in reversed(actions) if cached_first else actions:
        action(fast)
    plain.enable_cache(config())
    with counted(fast, compiled=2):
        for _ in range(2):
            same(denoise(fast), denoise(plain))
    for model in (plain, fast):
        model.disable_cache()
    with counted(fast, compiled=1):
        same(denoise(fast), denoise(plain))


@pytest.mark.parametrize("hooked_first", [False, True])
@pytest.mark.parametrize(
    ("action", "runs"),
    [
        (lambda x: x.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32), "compiled"),
        (lambda x: apply_group_offloading(x, "cpu", "cpu", num_blocks_per_group=1), "compiled"),
    ],
    ids=["casting", "group offload"],
)
def test_hooks_that_stay(action, runs, hooked_first):
    plain, fast = video_transformer(), video_transformer()
    for each in (action, compile) if hooked_first else (compile, action):
        each(fast)
    action(plain)
    with counted(fast, **{runs: 2}, reason="another `forward`"):
        for _ in range(2):
            same(denoise(fast), denoise(plain))


IDS = torch.arange(5, 14)[None]
PROMPT = dict(task_type="CAUSAL_LM", num_virtual_tokens=4)


def lora():
    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)


class Chat(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.model = inner

    def forward(self, text):
        return self.model(text)

    def generate(self, **arguments):
        return self.model.generate(**arguments)


class Tuned(peft.PeftModelForCausalLM):
    pass


WRAPPERS = {
    "prompt tuning": lambda m: peft.get_peft_model(m, peft.PromptTuningConfig(**PROMPT)),
    "prefix tuning": lambda m: peft.get_peft_model(m, peft.PrefixTuningConfig(**PROMPT)),
    "p-tuning": lambda m: peft.get_peft_model(
        m, peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=16)
    ),
    "mixed": lambda m: peft.get_peft_model(m, lora(), mixed=True),
    "tuner": lambda m: peft.LoraModel(m, lora(), "default"),
    "subclass": lambda m: Tuned(m, peft.PromptTuningConfig(**PROMPT)),
    "the user's": Chat,
    "the user's around PEFT's": lambda m: Chat(peft.get_peft_model(m, lora())),
}


def write(model):
    settings = dict(max_new_tokens=3, eos_token_id=None, return_dict_in_generate=True)
    return model.generate(input_ids=IDS, **settings, output_logits=True).logits


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_language_model_is_compiled(wrap):
    make = models.seeded(lambda: wrap(models.language_model()))
    plain, fast = make(), accel.compile(make(), "eager")
    with counted(fast, compiled=7), torch.no_grad():
        same(write(fast), write(plain))
        same(fast(IDS).logits, plain(IDS).logits)
        same(write(fast), write(plain))


def test_an_example_goes_through_the_wrapper():
    model = accel.compile(Chat(models.language_model()), "eager", example={"text": IDS})
    record = accel.report(model)["model"]
    assert (record.builds + record.cache_hits, counts(model)) == (1, (0, 0))


def test_a_forward_that_was_taken_before_compiling_is_counted():
    model = models.language_model()
    forward = model.forward
    accel.compile(model, "eager")
    with torch.no_grad(), counted(model, eager=2, reason="`LlamaForCausalLM.forward` runs"):
        same(forward(IDS).logits, models.language_model()(IDS).logits)  # Its body and its head.


@models.seeded
def two_towers():
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    vision = dict(sizes, image_size=8, patch_size=4)
    config = transformers.CLIPConfig(text_config=sizes, vision_config=vision, projection_dim=8)
    return transformers.CLIPModel(config)


@torch.no_grad()
def features(model):
    return model.get_text_features(IDS).pooler_output


def test_work_in_another_method_is_counted():
    model = accel.compile(two_towers(), "eager")
    for each in (model, copy.deepcopy(model)):
        with counted(each, eager=2, reason="`CLIPModel.get_text_features` runs its layers"):
            for _ in range(2):
                same(features(each), features(two_towers()))


def test_other_uses_of_its_layers_are_not_the_components():
    model = accel.compile(two_towers(), "eager", strict=True)
    pickled, expected = pickle.dumps(model), features(two_towers())
    assert b"accel." not in pickled
    with counted(model), torch.no_grad():
        same(features(copy.copy(model)), expected)
        same(features(pickle.loads(pickled)), expected)
        same(model.text_projection(model.text_model(IDS).pooler_output), expected)
    same(features(accel.restore(model)), expected)


def test_a_layer_that_is_kept_does_not_keep_its_model():
    model = accel.compile(two_towers(), "eager")
    tower, reference = model.text_model, weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    same(tower(IDS).pooler_output, two_towers().text_model(IDS).pooler_output)


def test_backward_hooks_and_checkpointing_work_and_count_once():
    def train(model):
        seen = []
        model.gradient_checkpointing_enable()
        model.model.layers[0].register_full_backward_hook(lambda _, __, out: seen.append(out[0]))
        model.train()(IDS, labels=IDS, use_cache=False).loss.backward()
        return seen

    model = accel.compile(models.language_model(), "eager")
    with counted(model, eager=1):
        same(train(model), train(models.language_model()))


class Autoencoder(nn.Module):
    """As `ConsistencyDecoderVAE`, whose decoder has another name."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder_unet, self.scale = small.make(), small.make(), nn.LayerNorm(48)

    def decode(self, x):
        return self.decoder_unet(self.scale(x))


def test_every_large_part_of_an_autoencoder_is_compiled():
    model = accel.compile(Autoencoder(), "eager")
    assert list(accel.report(model)) == ["encoder", "decoder_unet"]
    with counted(model, compiled=1):
        same(small.run(model.decode), small.run(Autoencoder().decode))
