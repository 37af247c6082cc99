"""Identity, strides and shared memory, of a call's inputs and of its results."""

import pytest
import torch
from torch import nn

from tests.core.programs import outcome, same_as_eager, script
from tests.models import Applying

pytestmark = pytest.mark.parametrize("backend", ["eager", "tvm"])
HELD = torch.arange(12.0).view(3, 4)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x, x + 1),
        lambda x: (x[1], x.t(), x.detach()),
        lambda x: (x.contiguous(), x.float(), x.clone()),
        lambda x: ((y := x * 2), y[0], y.t()),
        lambda x: ((y := x * 2), y),
        lambda x: ((y := x * 2)[1:], y[:2, ::2]),
        lambda x: (*(x * 2).chunk(2, 1), x * 2),
        lambda x: (x.sum(0).expand(5, 4), x + 0),
        lambda x: ((x * 2)[:, 0], x + 0),
        lambda x: (HELD, HELD[1], HELD + x),
    ],
)
def test_a_write_to_one_result_reaches_what_it_does_in_eager(backend, function):
    def program(prepare):
        model, seen = prepare(Applying(function)), []
        for _ in range(2):
            HELD.copy_(torch.randn(3, 4))
            x = torch.randn(4, 4)[1:]
            results = model(x)
            seen += [[each.stride() for each in results], [each is x for each in results]]
            for each in results:
                each[0].mul_(-3)
                seen.append([tensor.clone() for tensor in (x, HELD, *results)])
        return seen

    assert same_as_eager(program, backend).refusals == 0


def test_a_weight_that_is_returned_is_the_weight(backend):
    class Net(nn.Linear):
        def forward(self, x):
            return x + 1, self.weight

    def program(prepare):
        net = prepare(Net(2, 2))
        return net(torch.ones(1))[1] is net.weight

    assert same_as_eager(program, backend).refusals == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(8, 8, 3),
        lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()),
        lambda: nn.Sequential(nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)),
        lambda: nn.Sequential(nn.InstanceNorm2d(8), nn.ReflectionPad2d(1)),
        lambda: nn.Sequential(nn.ConvTranspose2d(8, 8, 2), nn.PixelShuffle(2)),
        lambda: nn.Sequential(nn.LayerNorm(6), nn.Softmax(1)),
        lambda: nn.Sequential(nn.Tanh(), nn.Flatten(2)),
    ],
)
def test_results_have_eagers_memory_format(backend, make):
    def program(prepare):
        model, x = prepare(make().eval()), torch.randn(2, 8, 6, 6)
        seen = [model(each) for each in (x, channels_last(x), x.mT, channels_last(x[:1]))]
        return seen, model.to(memory_format=torch.channels_last)(x)

    assert same_as_eager(program, backend, precision="fp32").refusals == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * 2 if a is b else a + b,
        lambda a, b: a * 2 if b is HELD else a + b,
        lambda a, b: a * 2 if any(b is each for each in [HELD]) else a + b,
        lambda a, b: a + b * (2 if b.is_contiguous() else 3),
        lambda a, b: a + b * b.stride(0),
        lambda a, b: a + (b * 2).view(-1)[:4],
        lambda a, b: a + b.storage_offset(),
        lambda a, b: a + (a.data_ptr() == b.data_ptr()),
        lambda a, b: a + b * getattr(b, "gain", 1),
        lambda a, b: a + b * isinstance(b, nn.Parameter),
    ],
)
def test_code_that_asks_what_an_input_is(backend, function):
    def program(prepare):
        model, a, wide = prepare(Applying(function)), torch.randn(3, 4), torch.randn(6, 4)
        tagged = a + 1
        tagged.gain = 5
        others = a + 1, a, HELD, a.t().contiguous().t(), wide[::2], wide[3:], a[:], tagged
        return [outcome(model, a, b) for b in (*others, nn.Parameter(a + 1), a + 1)]

    same_as_eager(program, backend)


@pytest.mark.parametrize("nested", [True, False])
def test_pytorchs_encoder_with_masks(backend, nested):
    def program(prepare):
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        encoder = prepare(nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested).eval())
        x, padded = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [3]])
        seen = [encoder(x, src_key_padding_mask=each) for each in (padded & False, padded)]
        layer = prepare(layer.eval())
        return seen, [layer(x, bias) for bias in (torch.zeros(6, 6), torch.eye(6))]

    assert same_as_eager(program, backend, precision="fp32").refusals == 2 * nested


@pytest.mark.parametrize(
    ("definition", "make", "read"),
    [
        ("(dict):\n def __init__(it, a): it['a'] = a", "Box(y)", "box['a']"),
        (
            "(tuple):\n def __new__(cls, a, b): return tuple.__new__(cls, (a, b))",
            "Box(y, y)",
            "box",
        ),
        ("(Pair):\n def __new__(cls, a): return Pair.__new__(cls, a * 2)", "Box(y)", "box.a"),
        ("(list): pass", "(box := Box([y]), setattr(box, 'a', y * 2))[0]", "box.a"),
    ],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_containers_with_ways_of_their_own(backend, definition, make, read, is_given):
    source = f"""
Pair = collections.namedtuple("Pair", "a")
class Box{definition}
pack, unpack = (lambda y: {make}), (lambda box: {read})
def forward(self, x): return unpack(x)[0] + 1 if {is_given} else pack(x + 1)
def call(net, later): return net(pack(torch.rand(4))) if {is_given} else unpack(net(torch.rand(4)))
"""
    script(source, backend)
