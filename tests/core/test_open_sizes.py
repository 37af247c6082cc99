"""One build serves every size that the model's code treats alike, and no other."""

import copy
import math
import random
import threading
import time
from argparse import Namespace

import pytest
import torch
from accel_backends.eager import EagerCompiler
from accel_backends.tvm.cpu.loader import CpuLoader
from torch import nn
from torch.nn import functional

import accel
from tests import models

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


class Text(nn.Module):
    def __init__(self, change=lambda x: x):
        super().__init__()
        self.places, self.change = nn.Parameter(torch.randn(64, 32)), change
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        x = x + self.places[:length]
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        y = self.change(x + self.out(y.transpose(1, 2).flatten(2)))
        return y, y[:, -1]


def text(batch, length):
    return torch.randn(batch, length, 32), torch.arange(length) <= torch.randint(99, (batch, 1))


def serve(model, calls, **settings):
    """Each call must give eager's results, with eager's strides, from compiled code."""
    plain = copy.deepcopy(model)
    accel.compile(model, "tvm", precision="fp32", strict=True, **settings)
    for inputs in calls:
        torch.testing.assert_close(
            model(*inputs), plain(*inputs), atol=1e-4, rtol=1e-4, check_stride=True
        )
    [record] = accel.report(model).values()
    assert record.library_share < 0.05
    return record


def loads(record):
    return record.builds + record.cache_hits


def test_one_build_serves_all_batches_and_lengths_here_and_in_a_later_process():
    draw = random.Random(0)
    sizes = [(2, 9), (3, 20), (5, 7), (2, 2), (32, 32), (16, 64), (2, 16), (3, 32)]
    sizes += [(draw.randint(2, 9), draw.randint(2, 64)) for _ in range(20)]
    assert loads(serve(Text(), [text(*size) for size in sizes])) <= 3
    later = serve(Text(), [text(11, 13), text(12, 50)])
    assert (later.builds, later.cache_hits) == (0, 1)


def test_one_build_serves_all_pictures():
    model = nn.Sequential(
        *(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 16, 3, 2)),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, padding=1)),
    )
    sizes = [(8, 8), (12, 10), (9, 14), (16, 16), (7, 41), (40, 33), (32, 6), (5, 5)]
    assert loads(serve(model, [(torch.randn(2, 16, *size),) for size in sizes])) <= 3


def tokens(batch, length):
    return torch.randint(2, 500, (batch, length)), text(batch, length)[1].long()


def flux_inputs(pixels, words):
    picture, prompt = torch.randn(1, 8 * pixels, 16), torch.randn(1, words, 32)
    places = torch.rand(8 * pixels, 3), torch.zeros(words, 3)
    return picture, prompt, torch.randn(1, 32), torch.rand(1), *places, torch.ones(1)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (models.clip, tokens),
        (models.t5, tokens),
        (lambda: models.vae().decoder, lambda height, width: (torch.randn(1, 4, height, width),)),
        (lambda: models.flux().transformer, flux_inputs),
    ],
    ids=["clip", "t5", "decoder", "flux"],
)
def test_every_pass_takes_the_open_sizes_of_real_models(make, inputs):
    sizes = [(2, 9), (3, 10), (4, 11), (7, 5), (8, 32), (5, 5)]
    assert loads(serve(make(), [inputs(*size) for size in sizes])) <= 3


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 2 if x.shape[1] > 30 else x,
        lambda x: x * 2 if x.shape[1] % 8 == 0 else x,
        lambda x: x * 2 if x.shape[0] == x.shape[1] else x,
        lambda x: x * 2 if isinstance(x.shape[1], int) and x.shape[1] > 30 else x,
        lambda x: x * {"40": 2}.get(f"{x.shape[1]}", 1),
        lambda x: x * {40: 2}.get(x.shape[1], 1),
        lambda x: x * math.log(x.shape[1]),
        lambda x: x / x.shape[1] + len(x),
        lambda x: x[:, :30][:, -20:] * 1,
        lambda x: torch.cat([each * 1 for each in x.split(16, 1)], 1),
        lambda x: x.squeeze(0) * 1,
    ],
)
def test_code_that_depends_on_a_size_gives_eagers_result_at_each(change):
    sizes = [(2, 9), (3, 10), (4, 11), (5, 13), (2, 40), (6, 6), (1, 12), (3, 1), (4, 25)]
    serve(Text(change), [text(*size) for size in sizes])


WHOLE = (int,)


def by_pattern(n):
    match n:
        case int() if n > 30:
            return 2
    return 1


def over_several_lines(n):
    is_whole = isinstance(
        n,
        int,
    )
    return 2 if is_whole and n > 30 else 1


def by_attribute(n):
    try:
        return 2 if n.real > 30 else 1
    except AttributeError:
        return 1


@pytest.mark.parametrize(
    "count",
    [
        by_pattern,
        over_several_lines,
        by_attribute,
        lambda n: (lambda box: 2 if isinstance(box.n, int) and box.n > 30 else 1)(Namespace(n=n)),
        lambda n: 2 if hasattr(n, "real") and n > 30 else 1,
        lambda n: 2 if isinstance(n, WHOLE) and n > 30 else 1,
        lambda n: 2 if n.__class__ is int and n > 30 else 1,
        lambda n: 2 if (n > 30) is True else 1,
        lambda n: 2 if round(n, -1) > 35 else 1,
        lambda n: math.ceil(n * 0.1 * 3),
        lambda n: math.floor(n * 0.7 + n * 0.1),
    ],
)
def test_code_in_which_a_symbol_is_unlike_its_value_gives_eagers_result(count):
    def head(x):
        return x[: count(x.shape[0])].neg()

    model = accel.compile(models.Applying(head), "tvm", precision="fp32", strict=True)
    for x in map(torch.randn, (9, 11, 13, 30, 35, 40)):
        torch.testing.assert_close(model(x), head(x))


def test_a_size_that_the_model_cannot_take_raises_its_own_error():
    model = Text()
    serve(model, [text(2, 9), text(3, 10), text(4, 11)])
    accel.compile(model, "tvm", precision="fp32")
    with pytest.raises(RuntimeError, match="must match the size"):
        model(*text(2, 65))


def test_a_warm_call_does_not_wait_for_another_threads_build(monkeypatch, tmp_path):
    model = accel.compile(nn.Linear(4, 4), "eager", strict=True, work_dir=tmp_path)
    model(torch.ones(2, 4))
    started, answered, build = threading.Event(), threading.Event(), EagerCompiler.build
    seen = []

    def slow_build(*args):
        started.set()
        seen.append(answered.wait(30))
        build(*args)

    monkeypatch.setattr(EagerCompiler, "build", slow_build)
    cold = threading.Thread(target=torch.no_grad()(model), args=(torch.ones(3, 4),))
    cold.start()
    assert started.wait(30)
    model(torch.ones(2, 4))
    answered.set()
    cold.join()
    assert seen == [True] and accel.report(model)["model"].compiled_calls == 3


@pytest.mark.parametrize(
    ("backend", "kind", "method", "earlier"),
    [("eager", EagerCompiler, "load", []), ("tvm", CpuLoader, "load_open", [(2, 9), (5, 7)])],
)
def test_a_build_that_is_stored_but_not_yet_loaded_is_shared(
    backend, kind, method, earlier, monkeypatch, tmp_path
):
    model = accel.compile(Text(), backend, strict=True, work_dir=tmp_path)
    for size in earlier:
        model(*text(*size))
    load, started, loaded = getattr(kind, method), threading.Event(), []

    def slow_load(*args):
        loaded.append(args)
        started.set()
        time.sleep(1)
        return load(*args)

    monkeypatch.setattr(kind, method, slow_load)
    first = threading.Thread(target=torch.no_grad()(model), args=text(3, 20))
    first.start()
    assert started.wait(120)
    model(*text(3, 20))
    first.join()
    assert len(loaded) == 1
    assert accel.report(model)["model"].compiled_calls == len(earlier) + 2
