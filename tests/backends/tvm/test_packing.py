"""Packing from a checkpoint's own bytes, once or in every call."""

from dataclasses import dataclass

import pytest
import torch
from accel_backends.tvm.cpu.runtime import narrow, streaming
from torch import nn
from torch.nn import functional

from accel.guard import gguf_blocks
from accel.protocol import QUANTISED, Affine, Encoded
from accel.support import memory
from tests import quantised
from tests.backends.tvm.harness import Harness, Lambda, StoredWeight, eager, error

FORMATS = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "float8_e4m3fn", "float8_e5m2", "int8"]


@dataclass
class Undecodable:
    encoded: Encoded
    version: object

    def read(self):
        pytest.fail("it was decoded by PyTorch")


def encode(kind: str, rows: int, length: int) -> tuple[Encoded, torch.Tensor]:
    if kind.startswith("Q"):
        weight = quantised.random_gguf(kind, rows, length)
        return Encoded(kind, (weight.as_tensor(),)), quantised.decode_gguf(weight).float()
    data = torch.randint(-127, 127, (rows, length), dtype=torch.int8)
    if kind == "int8":
        scales, zeros = torch.rand(2, rows, length // 32)
        values = (data.view(rows, -1, 32) - zeros[..., None]) * scales[..., None]
        return Encoded(kind, (data, scales, zeros)), values.flatten(1)
    data = data.view(getattr(torch, kind))
    data = data.float().nan_to_num(0, 0, 0).to(data.dtype)
    return Encoded(kind, (data,)), data.float()


def check_formats(harness: Harness, formats: list[str]) -> None:
    """The rows of an identity matrix bring out each weight."""
    x = torch.eye(512)
    built = harness.build(nn.Linear(512, 70, bias=False), x)
    for kind in formats:
        encoded, values = encode(kind, 70, 512)
        built.weights = {"weight": Undecodable(encoded, kind)}
        assert torch.equal(built(x)[0], values.T), kind


def test_each_format_is_decoded_to_the_bit(harness: Harness) -> None:
    check_formats(harness, FORMATS)


def test_the_other_vector_width(harness: Harness, other_width: int) -> None:
    check_formats(harness, ["Q4_0", "Q6_K"])


def test_joined_layers_may_differ_in_format(harness: Harness) -> None:
    x, kinds = torch.randn(9, 256), ["Q4_0", "Q8_0", "Q4_0"]
    parts = [encode(kind, 128, 256) for kind in kinds]
    module = Lambda(
        lambda *a: [functional.linear(a[3], w) for w in a[:3]], *(values for _, values in parts)
    )
    built = harness.build(module, x)
    assert len(built.packings) == 1
    built.weights = {f"part{i}": Undecodable(encoded, 0) for i, (encoded, _) in enumerate(parts)}
    assert max(map(error, built(x), eager(module, x))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_little_memory_layers_are_packed_in_each_call(harness, monkeypatch, dtype) -> None:
    layers = nn.Conv2d(32, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 21, 1), nn.Linear(20, 33)
    module, x = nn.Sequential(*layers).to(dtype), torch.randn(1, 32, 20, 20, dtype=dtype)
    kept = harness.build(module, x, precision="auto")
    expected = kept(x)[0]
    monkeypatch.setattr(streaming, "ALWAYS_KEPT_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 0)
    lean = harness.build(module, x, precision="auto")
    assert torch.equal(lean(x)[0], expected) and torch.equal(lean(x)[0], expected)
    assert lean.weights["0.weight"].reads == 2
    for built in (kept, lean):
        built.weights = built.weights | {"2.weight": StoredWeight(-layers[2].weight.detach(), 1)}
    assert torch.equal(lean(x)[0], kept(x)[0]) and not torch.equal(lean(x)[0], expected)


@pytest.mark.parametrize(("rows", "streams"), [(8, False), (512, True)])
def test_quantised_weights_keep_no_copy_for_many_rows(harness, monkeypatch, rows, streams) -> None:
    monkeypatch.setattr(streaming, "ALWAYS_KEPT_BYTES", 0)
    x, (encoded, values) = torch.randn(rows, 512), encode("Q4_0", 70, 512)
    built = harness.build(nn.Linear(512, 70, bias=False), x)
    built.weights = {"weight": Undecodable(encoded, 0)}
    assert error(built(x)[0], x @ values.T) < 1e-5
    assert bool(built.program._streams.buffers) == streams


def small_integers(
    rows: int, length: int, bits: int, group: int, has_offsets: bool
) -> tuple[Encoded, torch.Tensor]:
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, length), dtype=torch.int8)
    scales, offsets = torch.randn(2, rows, length // group)
    offsets *= has_offsets
    scales[1], offsets[1] = 0, 0  # A pruned column.
    values[2], values[2, 0], offsets[2] = 0, 1, 0  # Its factor would not fit at the usual step.
    dense = values.view(rows, -1, group) * scales[..., None] + offsets[..., None]
    return Encoded("other", (), lambda: Affine(values, scales, offsets), group), dense.flatten(1)


def quantised_layer(rows: int, length: int) -> tuple[nn.Module, str]:
    module = nn.Module()
    module.register_buffer(name := f"weight{QUANTISED}", torch.randn(rows, length))
    module.forward = lambda x: functional.linear(x, getattr(module, name))
    return module, name


def check_narrow(harness: Harness) -> None:
    (module, name), x = quantised_layer(70, 200), torch.randn(3, 200)
    built = harness.check(module, x, precision="auto")
    assert built.steps == ["NarrowMatVec"]
    built, plain = harness.build(module, x, precision="auto"), built.weights
    for form in ((8, 200, True), (4, 40, True), (8, 8, True), (4, 8, False), (8, 200, False)):
        encoded, dense = small_integers(70, 200, *form)
        built.weights = {name: Undecodable(encoded, form)}
        result, expected = built(x)[0], x @ dense.T
        assert error(result, expected) < 1e-3 and error(result[:, 2], expected[:, 2]) < 1e-2
        assert not result[:, 1].any() and not built.moved
    built.weights = plain
    assert error(built(x)[0], module(x)) < 1e-3


def test_few_rows_read_small_integers_as_they_are(harness: Harness) -> None:
    check_narrow(harness)


def test_few_rows_with_avx2(harness: Harness, other_width: int) -> None:
    if other_width > 16:
        pytest.skip("it needs AVX-512's own multiplication")
    check_narrow(harness)


def test_few_rows_read_ggufs_integers(harness: Harness, monkeypatch) -> None:
    monkeypatch.setattr(narrow, "_VALUES_AT_ONCE", 1)  # As for a large layer.
    (module, name), x = quantised_layer(70, 512), torch.randn(3, 512)
    x[1, ::100] *= 1000  # Outliers, as a language model's activations have.
    x[2] += 3  # The offsets then weigh most.
    built = harness.build(module, x, precision="auto")
    for kind in FORMATS[:5]:
        stored, dense = encode(kind, 70, 512)
        built.weights = {name: Undecodable(gguf_blocks.encoded(kind, *stored.parts), kind)}
        assert max(map(error, built(x)[0], x @ dense.T)) < 1e-3, kind
        assert built.program._streams._narrow and not built.moved


def test_offsets_may_cancel_large_integers(harness: Harness) -> None:
    (module, name), x = quantised_layer(70, 512), torch.rand(3, 512) + 1
    values, scales = torch.randint(120, 128, (70, 512), dtype=torch.int8), torch.ones(70, 1)
    encoded = Encoded("other", (), lambda: Affine(values, scales, -121 * scales), 512)
    built = harness.build(module, x, precision="auto")
    built.weights = {name: Undecodable(encoded, 0)}
    assert error(built(x)[0], x @ (values - 121.0).T) < 1e-3
    assert built.program._streams._narrow and not built.moved
