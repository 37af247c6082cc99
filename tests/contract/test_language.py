"""Causal language models. At fp32 they give eager's tokens."""

import copy
import functools
import pickle
import pydoc_data.topics
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from transformers import DynamicCache

import accel
from accel.errors import FallbackWarning
from benchmarks.peers.bf16 import in_bf16
from tests import models
from tests.contract.pairs import distance

PRETRAINED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TEXT = pydoc_data.topics.topics["execmodel"]  # From Python's own manual.
EXACT = 1e-4


def prompt(length=9, rows=2, seed=0):
    return torch.randint(3, 200, (rows, length), generator=torch.Generator().manual_seed(seed))


def write(model, ids=None, padding=0, **arguments):
    """The new tokens, and the logits that chose them."""
    ids = prompt() if ids is None else ids
    mask = torch.ones_like(ids)
    mask[-1, :padding] = 0
    defaults = dict(max_new_tokens=8, eos_token_id=None, pad_token_id=0, attention_mask=mask)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        output = model.generate(
            ids, **defaults | arguments, return_dict_in_generate=True, output_logits=True
        )
    return output.sequences, torch.stack(output.logits)


def contents(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


class Listener(transformers.generation.BaseStreamer):
    def __init__(self):
        self.heard = []

    def put(self, value):
        self.heard.append(value.tolist())

    def end(self):
        self.heard.append("end")


@pytest.fixture
def writers(pair):
    return pair(models.language_model, write, precision="fp32")


def same_tokens(writers, **arguments):
    tokens, _ = writers.agree(EXACT, **arguments)
    assert torch.equal(tokens, writers.last[0])


def both(writers, function, tolerance=EXACT):
    with torch.no_grad():
        expected, result = map(function, (writers.plain, writers.fast))
    assert distance(result, expected) < tolerance


def generate_in_every_way(writers, ids):
    one = ids[:1]
    same_tokens(writers, ids=one[:, :1], num_beams=2)
    loads = writers.loads()
    same_tokens(writers, ids=one[:, :20], num_beams=2)
    same_tokens(writers, ids=one, num_beams=2, num_return_sequences=2)
    same_tokens(writers, ids=ids[:, :60], padding=7)
    same_tokens(writers, ids=one[:, :49], do_sample=True, num_return_sequences=2)
    assert writers.loads() == loads
    listeners = Listener(), Listener()
    for model, listener in zip((writers.plain, writers.fast), listeners, strict=True):
        write(model, one[:, :12], streamer=listener)
    assert listeners[0].heard == listeners[1].heard


@pytest.mark.representative
@pytest.mark.row("Causal language models")
def test_beams_lengths_padding_sampling_and_streaming(writers):
    generate_in_every_way(writers, prompt(210))


@pytest.mark.row("Causal language models")
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model(pair, backend, name):
    if backend == "eager":
        pytest.skip("the small models cover the reference backend")
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[:3000], return_tensors="pt")
    ids = ids.input_ids[:, :240].view(2, -1)
    writers = pair(load, write, precision="fp32")
    generate_in_every_way(writers, ids)

    accel.compile(writers.fast, backend, strict=True)
    with torch.no_grad():
        expected, ours = (model(ids).logits for model in (writers.plain, writers.fast))
        theirs = in_bf16(writers.plain)(ids, use_cache=False).logits
    writers.precision, writers.most_moved = "auto", 5  # Trained weights have outliers.
    assert distance(ours, expected) <= distance(theirs.float(), expected)


@pytest.mark.row("Causal language models")
@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "gpt_neox", "gemma3_text"])
def test_other_architectures(pair, kind):
    writers = pair(functools.partial(models.language_model, kind), write, precision="fp32")
    same_tokens(writers, ids=prompt(70), padding=3)


@pytest.mark.row("Call `forward` on a language model")
def test_scoring_gives_every_field(writers):
    ids = prompt(61)
    mask = (torch.arange(61) < torch.tensor([[61], [40]])).long()

    def score(model):
        output = model(ids, mask, labels=ids, output_hidden_states=True)
        assert list(output) == ["loss", "logits", "cache", "hidden_states"]
        assert type(output.cache) is DynamicCache
        return output.loss, output.logits, output.hidden_states, contents(output.cache)

    both(writers, score)
    embed = writers.plain.get_input_embeddings()
    both(writers, lambda m: m(inputs_embeds=embed(ids), use_cache=False, return_dict=False))
    both(writers, lambda model: model(ids[:1].repeat(3, 1), logits_to_keep=5).logits)


@pytest.mark.representative
@pytest.mark.row("Keep, copy, crop or edit a KV cache")
def test_a_cache_behaves_as_its_own(writers):
    def converse(model):
        def say(cache, length=1):
            return model(prompt(length, seed=length), cache=cache, logits_to_keep=1).logits

        cache = DynamicCache()
        results = [say(cache, 30)]
        cache.reorder_cache(torch.tensor([1, 1]))
        results += [say(cache), say(cache, 4)]
        cache.crop(-3)
        cache.reorder_cache(torch.tensor([1, 0]))
        results.append(say(cache))
        copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
        assert {type(layer).__name__ for each in copies for layer in each.layers} == {
            "DynamicLayer"
        }
        results += [say(each, 2) for each in (cache, *copies)]
        cache.layers[1].values[:, :, 3] *= -9
        results.append(say(cache))
        cache.layers[0].reorder_cache(torch.tensor([1, 0]))
        results += [say(cache), contents(cache)]
        cache.reset()
        return [*results, say(cache, 5)]

    both(writers, converse)


@pytest.mark.row("Keep, copy, crop or edit a KV cache")
def test_beams_move_no_keys_and_the_cache_grows(writers):
    def converse(model):
        cache = model(prompt(20, 1).repeat(2, 1), logits_to_keep=1).cache
        return cache, model(prompt(600), cache=cache, logits_to_keep=1).logits

    both(writers, lambda model: converse(model)[1])
    with torch.no_grad():
        cache, _ = converse(writers.fast)
    pool = cache.layers[0].sequences.pool
    before = pool.layers[0][0].clone()
    cache.reorder_cache(torch.tensor([1, 1]))
    assert cache.layers[0].sequences.pool is pool
    assert pool.families == 1
    assert torch.equal(pool.layers[0][0], before)


@pytest.mark.row("Causal language models")
def test_weights_adapters_and_dtypes(pair):
    writers = pair(models.language_model, lambda model: write(model, max_new_tokens=1)[1])
    writers.agree()
    loads = writers.loads()
    writers.agree_on_change(lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_())
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    writers.agree_on_change(lambda model: model.add_adapter(lora) or model.eval())
    writers.assert_no_new_build(loads)
    writers.do(lambda model: model.to(torch.bfloat16))
    both(writers, lambda model: contents(model(prompt(), logits_to_keep=1).cache), tolerance=5e-2)


@pytest.mark.row("Causal language models")
def test_prompt_lookup_and_threads(writers):
    same_tokens(writers, ids=prompt(6, 1).repeat(1, 4), prompt_lookup_num_tokens=3)
    results = {}

    def work(length):
        results[length] = write(writers.fast, prompt(length))[0]

    threads = [threading.Thread(target=work, args=[length]) for length in (5, 50)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert all(torch.equal(results[n], write(writers.plain, prompt(n))[0]) for n in (5, 50))


def test_an_example_builds_both_phases(backend):
    model, state = models.language_model(), torch.get_rng_state()
    example = dict(input_ids=prompt(), max_new_tokens=500, do_sample=True, pad_token_id=0)
    accel.compile(model, backend, precision="fp32", example=example, strict=True)
    assert torch.equal(torch.get_rng_state(), state)
    before = accel.report(model)["model"]
    write(model, prompt(33))
    after = accel.report(model)["model"]
    assert (before.compiled_calls, after.compiled_calls) == (0, 8)
    assert before.builds + before.cache_hits == after.builds + after.cache_hits == 2


@pytest.mark.row("Sliding windows, soft caps and long RoPE")
def test_a_text_that_outgrows_its_window_under_a_soft_cap(pair):
    settings = dict(sliding_window=13, attn_logit_softcapping=0.5, query_pre_attn_scalar=4)
    make = functools.partial(models.language_model, "gemma2", **settings)
    writers = pair(make, write, precision="fp32")
    same_tokens(writers, num_beams=2, ids=prompt(rows=1))
    same_tokens(writers, num_beams=2, ids=prompt(70, rows=1))
    assert writers.loads() == 2
    assert not accel.report(writers.fast)["model"].divided


@pytest.mark.filterwarnings("error::accel.errors.FallbackWarning")
@pytest.mark.parametrize("records_past", [False, True])
def test_a_sliding_cache_forgets_what_eagers_does(records_past):
    def converse(model):
        def say(length):
            return model(prompt(length, seed=length), cache=cache, logits_to_keep=1).logits

        cache = DynamicCache(config=model.config)
        if records_past:
            cache.activate_past_recording()
        results = [say(30), contents(cache), say(1), say(4)]
        if records_past:
            cache.crop(-3)
            results += [say(2), contents(cache), say(1)]
        else:
            with pytest.raises(RuntimeError, match="does not track past states"):
                cache.crop(-3)
        results += [say(1), contents(cache), cache.get_seq_length()]
        assert not any(record.divided for record in accel.report(model).values())
        return results

    make = functools.partial(models.language_model, "mistral", sliding_window=13)
    same_on_the_reference_backend(make, converse)


@pytest.mark.row("Sliding windows, soft caps and long RoPE")
def test_long_rope_changes_its_frequencies_with_the_whole_text(pair):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6, rope_theta=1e4)
    sizes = dict(original_max_position_embeddings=62, max_position_embeddings=256)
    make = functools.partial(models.language_model, "phi3", rope_parameters=rope, **sizes)
    writers = pair(make, write, precision="fp32")
    for length in (58, 100, 9):
        same_tokens(writers, ids=prompt(length), padding=3)
    assert writers.loads() == 2
    assert not accel.report(writers.fast)["model"].divided


@pytest.mark.row("Generate with another kind of cache")
def test_a_static_cache(writers):
    same_tokens(writers, cache_implementation="static")
    assert "StaticCache" in accel.report(writers.fast)["model"].divided[""]


# Its attention is scaled by the cache's length, but only past the trial's few tokens.
TEMPERED = dict(floor_scale=12, no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=80)
CHUNKED = dict(TEMPERED, attention_chunk_size=12, attn_temperature_tuning=False)


class Smoothing(torch.nn.Module):
    """Mixes neighbouring tokens outside attention, which steps would cut through."""

    def forward(self, x):
        return x.cumsum(1)


def smoothing():
    model = models.language_model()
    model.model.layers[0].mlp = Smoothing().eval()
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (smoothing, "another result when it is run in steps"),
        (functools.partial(models.language_model, "llama4_text", **TEMPERED), "another result"),
        (functools.partial(models.language_model, sliding_window=5), "sliding window of 5"),
        (functools.partial(models.language_model, "bloom"), "steps|attention interface"),
        (functools.partial(models.language_model, "llama4_text", **CHUNKED), "window of 12"),
    ],
)
def test_what_steps_would_get_wrong_runs_in_regions(make, cause):
    plain, fast = make(), accel.compile(make(), "eager")
    torch.testing.assert_close(write(fast), write(plain))
    record = accel.report(fast)["model"]
    assert record.regions and re.search(cause, record.divided[""])


def same_on_the_reference_backend(make, function):
    results = []
    for prepare in (lambda model: model, lambda model: accel.compile(model, "eager")):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            results.append(function(prepare(make().eval())))
    torch.testing.assert_close(*results, atol=EXACT, rtol=EXACT)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lengths = []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.lengths.append(x.shape[1])
        self.calls += 1
        return x + torch.rand(())


def test_the_trial_leaves_no_mark(undivided):
    def function(model):
        counting = model.model.layers[0].mlp = Counting()
        return model(prompt()).logits, counting.lengths, counting.calls, torch.rand(3)

    with pytest.warns(FallbackWarning):
        same_on_the_reference_backend(models.language_model, function)


class Stepping(torch.nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x


def test_a_layer_that_counts_its_calls_in_an_attribute(undivided):
    def function(model):
        stepping = model.model.layers[0].mlp = Stepping()
        return write(model), stepping.steps

    with pytest.warns(FallbackWarning, match="Stepping.steps"):
        same_on_the_reference_backend(models.language_model, function)


class Truncating(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **rest):
        return super().forward(input_ids[:, -60:], **rest)


def test_a_subclass_sees_the_whole_text(undivided):
    make, ids = functools.partial(Truncating, models.language_model().config), prompt(70)
    with pytest.warns(FallbackWarning, match="`forward` of its own"):
        same_on_the_reference_backend(make, lambda model: model(ids).logits)
    same_on_the_reference_backend(make, lambda model: model(ids, use_cache=False).logits)


@pytest.mark.filterwarnings("error::accel.errors.FallbackWarning")
def test_a_model_that_also_reads_pictures_returns_its_cache():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlavaConfig(
        text_config=models.language_model().config,
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
    )
    make = functools.partial(transformers.LlavaForConditionalGeneration, config)
    same_on_the_reference_backend(make, lambda model: contents(model(prompt()).cache))


def test_a_model_with_several_embeddings_runs_eagerly(undivided):
    sizes = dict(hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.MusicgenDecoderConfig(**sizes, num_codebooks=2)
    make = functools.partial(transformers.MusicgenForCausalLM, config)
    with pytest.warns(FallbackWarning, match="steps"):
        same_on_the_reference_backend(make, lambda model: model(prompt()).logits)


@pytest.mark.filterwarnings("error::accel.errors.FallbackWarning")
def test_a_cache_with_spare_layers_and_threads_that_copy_it():
    def function(model):
        caches = [DynamicCache(config=model.config) for _ in range(20)]
        model.config.num_hidden_layers = 1
        with ThreadPoolExecutor(4) as threads:
            for cache in caches:
                model(prompt(), cache=cache, logits_to_keep=1)
                copies = list(threads.map(copy.deepcopy, [cache] * 4))
        return list(map(contents, copies))

    same_on_the_reference_backend(models.language_model, function)


def test_a_bad_token_raises_the_models_own_error(backend):
    model = accel.compile(models.language_model("gpt2", max_position_embeddings=16), backend)
    for ids in (prompt(17), prompt() + 200):
        with pytest.raises((IndexError, RuntimeError)) as own:  # IPEX's embedding has the second.
            write(models.language_model("gpt2", max_position_embeddings=16), ids)
        with pytest.raises(own.type):
            write(model, ids)


def test_hidden_states_of_a_prompt_come_without_its_logits(writers):
    def states(model, ids):
        output = model(ids, logits_to_keep=1, output_hidden_states=True)
        assert output.logits.untyped_storage().nbytes() <= 4 * 2 * 200
        return output.logits, output.hidden_states

    for length in (1, 70):
        both(writers, functools.partial(states, ids=prompt(length)))


def test_many_short_prompts_take_little_memory():
    model = accel.compile(models.language_model(), "eager", strict=True)
    with torch.no_grad():
        pool = model(prompt(4, 128), logits_to_keep=1).cache.layers[0].sequences.pool
    assert pool.layers[0][0].shape[2] <= 16


def test_another_models_cache_gives_eagers_error(backend):
    model = accel.compile(models.language_model(), backend, precision="fp32")
    with torch.no_grad(), pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        cache = models.language_model(head_dim=4)(prompt(900)).cache
        model(prompt(1), cache=cache)


def test_without_a_cache_any_model_is_compiled():
    make = functools.partial(models.language_model, "bloom", use_cache=False)
    model = accel.compile(make(), "eager", strict=True)
    with torch.no_grad():
        assert distance(model(prompt()).logits, make()(prompt()).logits) < EXACT
