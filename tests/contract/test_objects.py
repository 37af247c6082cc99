import copy
import gc
import inspect
import pickle
import weakref

import diffusers
import pytest
import torch

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, VISIBLE, denoise, distance, draw

pytestmark = pytest.mark.row("Save, copy, pickle, `from_pipe`, compile again, restore")


def test_the_objects_are_the_same(pipes):
    plain, fast = pipes.plain.unet, pipes.fast.unet
    assert type(fast) is type(plain)
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    assert repr(fast) == repr(plain)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_saved_files_are_those_of_the_plain_pipeline(pipes, tmp_path):
    def saved(pipe, folder):
        pipe.save_pretrained(folder)
        return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}

    assert saved(pipes.fast, tmp_path / "fast") == saved(pipes.plain, tmp_path / "plain")
    reloaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "fast")
    assert distance(draw(reloaded), pipes.last) < 1e-5
    pipes.agree()


def test_from_pipe_shares_the_compiled_components(pipes):
    def edit(pipe):
        editor = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
        return draw(editor, image=models.photo(), num_inference_steps=3)

    assert distance(edit(pipes.fast), edit(pipes.plain)) < TOLERANCE
    assert pipes.count("compiled_calls", "vae.encoder") == 1


def test_a_deep_copy_is_compiled_and_uses_its_own_weights(pipes):
    plain, fast = copy.deepcopy(pipes.plain), copy.deepcopy(pipes.fast)
    for pipe in (plain, fast):
        pipe.unet.conv_out.weight.data.neg_()
    assert distance(draw(fast), draw(plain)) < TOLERANCE
    assert distance(draw(fast), pipes.agree()) > VISIBLE
    assert accel.report(fast)["unet"].compiled_calls == 4


def test_a_pickle_holds_the_plain_model(unets):
    pickled = pickle.dumps(unets.fast)
    assert b"accel." not in pickled
    loaded = pickle.loads(pickled)
    assert torch.equal(denoise(loaded), unets.last)
    loaded.conv_out.weight.data.neg_()
    assert distance(denoise(loaded), unets.agree()) > VISIBLE
    denoise(accel.compile(loaded, unets.backend, strict=True))
    assert accel.report(loaded)["model"].compiled_calls == 1


def test_compiling_again(unets):
    assert accel.compile(unets.fast, unets.backend, strict=True) is unets.fast
    unets.agree()
    assert (unets.loads(), unets.count("compiled_calls")) == (1, 2)
    accel.compile(unets.fast, unets.backend, strict=True, precision="fp32")
    unets.agree(1e-4)
    accel.restore(unets.fast)
    assert vars(unets.fast).keys() == vars(unets.plain).keys()


def test_restore_gives_the_exact_eager_result_and_frees_the_builds(pipes):
    runner = weakref.ref(accel.model.swap.handler_of(pipes.fast.unet))
    assert pipes.count("compiled_calls") > 0
    accel.restore(pipes.fast)
    assert runner() is None
    assert not accel.report(pipes.fast)
    assert torch.equal(draw(pipes.fast), pipes.last)


@pytest.mark.representative
def test_nothing_keeps_a_deleted_model_alive(backend):
    unet = accel.compile(models.unet(), backend, strict=True)
    denoise(unet)
    references = [weakref.ref(unet), weakref.ref(unet.conv_in.weight.untyped_storage())]
    del unet
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_compiled_model_inside_another(pair, backend):
    def make():
        vae = models.vae()
        return torch.nn.Sequential(vae.post_quant_conv, vae.decoder)

    stacks = pair(make, torch.no_grad()(lambda model: model(torch.ones(1, 4, 16, 16))))
    accel.compile(stacks.fast[1], backend, strict=True)
    stacks.agree()
    stacks.agree_on_change(lambda model: model[1].conv_out.weight.data.neg_())
