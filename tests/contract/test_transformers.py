"""Encoder-decoders and text encoders. At fp32 they give eager's tokens."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

import accel
from tests import models
from tests.contract.pairs import distance
from tests.contract.test_language import EXACT, both, contents, prompt, same_tokens, write

pytestmark = pytest.mark.regions  # `generate` calls the encoder by itself.
row = pytest.mark.row
encoder_decoders = row("Encoder-decoder models, such as T5, BART and Whisper")


@models.seeded
def translator(kind="t5"):
    config = dict(vocab_size=200, d_model=48, decoder_start_token_id=1, pad_token_id=0)
    config |= dict(bos_token_id=1, eos_token_id=2, forced_eos_token_id=None)
    head = transformers.AutoModelForSeq2SeqLM
    if kind.endswith("t5"):
        config |= dict(d_kv=12, d_ff=80, num_layers=2, num_heads=4)
    else:
        config |= dict(encoder_layers=1, encoder_attention_heads=4, encoder_ffn_dim=80)
        config |= dict(decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=80)
        config |= dict(init_std=0.15)
    if kind == "whisper":
        config |= dict(num_mel_bins=8, max_source_positions=30, begin_suppress_tokens=None)
        head = transformers.AutoModelForSpeechSeq2Seq
    return head.from_config(transformers.AutoConfig.for_model(kind, **config))


def assert_in_steps(model):
    record = accel.report(model)["model"]
    assert record.compiled_calls and not record.divided and not record.eager_calls


def on_the_reference_backend(make, function):
    fast = accel.compile(make(), "eager", strict=True)
    with torch.no_grad():
        assert distance(function(fast), function(make())) < EXACT
    return fast


@pytest.mark.representative
@encoder_decoders
def test_beams_and_padding_with_a_relative_position_bias(pair):
    writers = pair(translator, write, precision="fp32")
    same_tokens(writers, ids=prompt(60), padding=7, num_beams=3)
    loads = writers.loads()
    same_tokens(writers, ids=prompt(60, seed=1), padding=30, num_beams=4, max_new_tokens=30)
    assert writers.loads() == loads == 3
    assert_in_steps(writers.fast)
    accel.restore(writers.fast)
    assert not any("forward" in vars(layer) for layer in writers.fast.modules())


@encoder_decoders
def test_a_prompt_for_the_decoder_and_a_mask_that_it_ignores(pair):
    def transcribe(model, **settings):
        sound = torch.randn(2, 8, 60, generator=torch.Generator().manual_seed(0))
        settings |= dict(attention_mask=torch.arange(60) < torch.tensor([[60], [20]]))
        settings |= dict(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        output = model.generate(sound, decoder_input_ids=prompt(3), **settings)
        return output.sequences, output.logits, contents(output.cache.cross_attention_cache)

    writers = pair(functools.partial(translator, "whisper"), transcribe, precision="fp32")
    same = writers.agree(EXACT)
    assert torch.equal(same[0], writers.last[0])
    assert_in_steps(writers.fast)


@pytest.mark.parametrize("kind", ["bart", "m2m_100"])
def test_other_architectures(kind):
    function = functools.partial(write, ids=prompt(20, rows=3), padding=5, num_beams=2)
    assert_in_steps(on_the_reference_backend(functools.partial(translator, kind), function))


def test_a_bias_past_its_first_span_and_more_rows_than_a_step_holds():
    def function(model):
        encoded = model.get_encoder()(prompt(5, rows=50))
        output = model(encoder_outputs=encoded, decoder_input_ids=prompt(511, rows=50))
        results, given = [], dict(encoder_outputs=encoded, cache=output.cache)
        for seed in range(3):
            ids = prompt(1, rows=50, seed=seed)
            output = model(**given, decoder_input_ids=ids, output_hidden_states=True)
            results += [output.logits, output.decoder_hidden_states]
        assert list(output) == [
            "logits",
            "cache",
            "decoder_hidden_states",
            "encoder_last_hidden_state",
        ]
        return results

    assert_in_steps(on_the_reference_backend(translator, function))


def test_an_encoder_decoders_cache_behaves_as_its_own():
    def function(model):
        def say(cache, length=1):
            ids = prompt(length, seed=len(results))
            results.append(
                model(encoder_outputs=encoded, decoder_input_ids=ids, cache=cache).logits
            )

        results, encoded = [], model.get_encoder()(prompt())
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        say(cache), say(cache)
        assert cache.is_updated == {0: True, 1: True}
        cache.reorder_cache(torch.tensor([1, 1]))
        say(cache), say(copy.deepcopy(cache)), say(cache, 3)
        cache.crop(-2)
        cache.cross_attention_cache.layers[1].values[0] *= -9
        say(cache)
        results += [contents(cache.self_attention_cache), contents(cache.cross_attention_cache)]
        cache.reset()
        say(cache)
        return results

    plain, fast = translator("bart"), accel.compile(translator("bart"), "eager")
    with torch.no_grad():
        assert distance(function(fast), function(plain)) < EXACT
    assert not accel.report(fast)["model"].divided


@pytest.mark.parametrize(
    "change", [lambda x: x.flip(0), lambda x: -x if x.shape[1] > 50 else x, lambda x: x.roll(9, 1)]
)
def test_a_layer_that_mixes_the_encoders_tokens_runs_in_regions(change):
    def make():
        model = translator()
        model.decoder.block[0].layer[1].EncDecAttention.k = models.Applying(change).eval()
        return model

    fast = accel.compile(make(), "eager")
    assert distance(write(fast, prompt(60)), write(make(), prompt(60))) < EXACT
    assert "run in steps" in accel.report(fast)["model"].divided[""]


def test_an_encoder_does_not_keep_its_model_alive():
    model = accel.compile(translator(), "eager")
    encoder, reference = model.get_encoder(), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert torch.equal(encoder(prompt())[0], translator().get_encoder()(prompt())[0])


@row("A language model as a text encoder")
def test_a_text_encoder_makes_or_fills_a_cache(pair):
    mask = torch.arange(9) < torch.tensor([[9], [6]])

    def encode(model, cache=None):
        output = model(prompt(), mask, cache=cache, output_hidden_states=True)
        assert type(output.cache) is DynamicCache and cache in (None, output.cache)
        length = torch.tensor(output.cache.get_seq_length())
        return output.hidden_states, contents(output.cache), length

    def fill(model):
        cache = DynamicCache(config=model.config)
        layers = list(cache.layers)
        return encode(model, cache), [layer.keys for layer in layers]

    def make():
        layers = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=5)
        return models.language_model("gemma3_text", **layers).model

    encoders = pair(make, encode, precision="fp32")
    for function in (encode, fill, fill):
        both(encoders, function)
        assert not accel.report(encoders.fast)["model"].divided
    assert encoders.loads() <= 2


@row("A language model as a text encoder")
def test_a_sliding_cache_counts_its_tokens_at_any_length(pair):
    @torch.no_grad()
    def encode(model, length):
        cache = model(prompt(length)).cache
        return contents(cache), torch.tensor(cache.get_seq_length())

    def make():
        return models.language_model("mistral", sliding_window=13, num_hidden_layers=1).model

    encoders = pair(make, encode, precision="fp32")
    shift = 3 * (encoders.backend == "tvm")  # A length that another backend has traced stays fixed.
    for length in (20, 21, 22):
        encoders.agree(EXACT, length=length + shift)
    loads = encoders.loads()
    encoders.agree(EXACT, length=40 + shift)
    encoders.agree(EXACT, length=31 + shift)
    assert encoders.backend != "tvm" or encoders.loads() == loads
    encoders.agree(EXACT, length=5)


def test_a_text_encoder_that_goes_on_from_its_cache_runs_in_regions():
    def function(model):
        cache = DynamicCache()
        return [model(prompt(length), cache=cache)[0] for length in (9, 1, 1)], contents(cache)

    fast = on_the_reference_backend(lambda: models.language_model().model, function)
    assert "earlier tokens" in accel.report(fast)["model"].divided[""]


@row("A `SentenceTransformer` or `CrossEncoder`")
def test_a_sentence_transformer(pair):
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A fine film.", "It rains."]
    make = functools.partial(library.SentenceTransformer, name, device="cpu")
    embedders = pair(make, lambda model: model.encode(texts))
    embedders.most_moved = 2
    embedders.agree()
    (record,) = accel.report(embedders.fast).values()
    assert record.compiled_calls == 1 and not record.divided
    assert not accel.report(accel.restore(embedders.fast))
