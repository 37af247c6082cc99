"""Hard inputs after easy ones, through `accel.compile`: the result, the report and the store."""

import copy
import math

import pytest
import torch
from accel_backends.tvm.cpu.runtime.packing import Packer
from torch import nn
from torch.nn import functional

import accel
from accel.dispatch import check, contexts
from accel.support import memory
from tests import models
from tests.backends.tvm.harness import Lambda, error

pytestmark = pytest.mark.usefixtures("harness")
OUTLIER = torch.ones(256).index_fill(0, torch.tensor(0), 1e4)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def compiled(plain: nn.Module, **settings) -> nn.Module:
    return accel.compile(copy.deepcopy(plain.eval()), "tvm", strict=True, **settings)


def record(model: nn.Module):
    return accel.report(model)["model"]


def moved_by(plain: nn.Module, first: tuple, later: tuple, tmp_path) -> dict[str, str]:
    """The later call must be right without the whole component stepping up."""
    fast = compiled(plain, work_dir=tmp_path)
    fast(*first)
    assert not record(fast).moved
    assert error(fast(*later), plain(*later)) < 1e-3
    assert (record(fast).precision, record(fast).builds) == ("auto", 1)
    return record(fast).moved


def undoing_an_outlier() -> nn.Module:
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    model[0].weight /= OUTLIER
    return model


def test_an_outlier_after_a_warm_up_on_zeros(tmp_path) -> None:
    x = torch.randn(256, 256)
    assert moved_by(undoing_an_outlier(), (x * 0,), (x * OUTLIER,), tmp_path) == {"0": "fp32"}


def test_an_attention_sink(tmp_path) -> None:
    def attend(layers: nn.ModuleDict, x: torch.Tensor, *kv: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(layers["to_q"](x), *kv)

    to_q, (q, k, v) = nn.Linear(64, 64, bias=False), torch.randn(3, 1, 2, 1024, 64)
    nn.init.orthogonal_(to_q.weight)
    easy = q.clone(), k.clone(), v.clone()
    q, k, v = 0.3 * q, 0.3 * k, v + 1
    q[..., 0], k[..., 0], k[:, :, 0, 0] = 4, 0, 20
    v[:, :, 0] *= 0.02
    plain, hard = Lambda(attend, nn.ModuleDict({"to_q": to_q})), (q @ to_q.weight, k, v)
    assert moved_by(plain, easy, hard, tmp_path) == {"part0 (attention)": "fp32"}


def test_an_offset(tmp_path) -> None:
    layer, x = nn.Linear(256, 256), torch.randn(256, 256)
    layer.weight -= layer.weight.mean(1, keepdim=True)
    assert moved_by(layer, (x,), (x + 1000,), tmp_path) == {"": "fp32"}


def before_an_instance_norm() -> nn.Module:
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers, nn.InstanceNorm2d(32), nn.Conv2d(32, 3, 3))


def test_fog(tmp_path) -> None:
    photo = torch.rand(1, 3, 96, 96)
    moved = moved_by(before_an_instance_norm(), (photo,), (0.8 + 0.004 * photo,), tmp_path)
    assert moved == {"0": "fp32", "2": "fp32"}


def test_bright_spots(tmp_path) -> None:
    def normalised(conv: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(conv(x).movedim(1, -1), (32,))

    plain, picture = Lambda(normalised, nn.Conv2d(32, 32, 3, 1, 1)), torch.randn(1, 32, 64, 64)
    spots = picture.clone()
    spots[..., 8::16, 8::16] *= 1e4
    assert moved_by(plain, (picture,), (spots,), tmp_path) == {"part0": "fp32"}


def test_decisions(tmp_path) -> None:
    ones, hole = torch.ones(32, 32, 3, 3), torch.ones(1, 32, 64, 64)
    hole[..., 13:42, 18:47] = 0
    dilate = Lambda(lambda w, mask: (functional.conv2d(mask, w, padding=1) > 0).float(), ones)
    assert not moved_by(dilate, (hole * 0 + 1,), (hole,), tmp_path)
    labels = Lambda(lambda f, x: f(x).argmax(-1), nn.Linear(256, 256))
    x = torch.randn(64, 256)
    assert not moved_by(labels, (x,), (x * 1e19,), tmp_path)


@pytest.mark.usefixtures("causal_with_a_mask")
def test_causal_attention_with_a_mask(tmp_path) -> None:
    qkv, mask = torch.randn(3, 1, 2, 256, 64), torch.ones(1, 1, 256, 256, dtype=torch.bool)
    plain = Lambda(lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True))
    assert not moved_by(plain, (*qkv, mask), (*qkv, mask & (torch.arange(256) < 100)), tmp_path)


def test_a_move_needs_no_trace_and_packs_one_layer(tmp_path, monkeypatch) -> None:
    plain, x = undoing_an_outlier(), torch.randn(40, 256)
    compiled(plain, work_dir=tmp_path)(x)
    fast, packed, pack = compiled(plain, work_dir=tmp_path), [], Packer.__call__
    monkeypatch.delattr(contexts.CallContext, "trace")
    fast(x)
    monkeypatch.setattr(Packer, "__call__", lambda *args: packed.append(args[1]) or pack(*args))
    assert error(fast(x * OUTLIER), plain(x * OUTLIER)) < 1e-3
    assert [recipe[-1].attrs["arithmetic"] for recipe in packed] == ["fp32"]
    assert "Moved in model: 0 to fp32." in repr(accel.report(fast))


def test_a_move_stays_with_its_checkpoint_at_any_size_and_in_later_runs(tmp_path) -> None:
    plain, x = undoing_an_outlier(), torch.randn(40, 256)
    compiled(plain, work_dir=tmp_path)(x * OUTLIER)
    fast = compiled(plain, work_dir=tmp_path)
    for rows in (40, 17, 1):
        fast(x[:rows])
        assert record(fast).moved == {"0": "fp32"}
    other = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    for checkpoint, moved in ((other, {}), (plain, {"0": "fp32"})):
        fast.load_state_dict(checkpoint.state_dict())
        assert error(fast(x * OUTLIER), checkpoint(x * OUTLIER)) < 1e-3
        assert record(fast).moved == moved


def test_a_layer_moves_after_the_store_is_emptied(tmp_path) -> None:
    plain, x = undoing_an_outlier(), torch.randn(40, 256)
    fast = compiled(plain, work_dir=tmp_path)
    fast(x)
    accel.store.Store(tmp_path).prune(0)
    assert error(fast(x * OUTLIER), plain(x * OUTLIER)) < 1e-3
    assert record(fast).moved == {"0": "fp32"}


def test_a_flat_warm_up_moves_no_layer_for_real_inputs(tmp_path) -> None:
    fast = compiled(before_an_instance_norm(), work_dir=tmp_path)
    fast(torch.zeros(1, 3, 32, 32))
    assert record(fast).moved
    fast(torch.randn(1, 3, 32, 32))
    assert (record(fast).precision, record(fast).moved) == ("auto", {})


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_hidden_value_that_is_not_finite_gives_eagers_result(tmp_path, value: float) -> None:
    conv, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(1, 16, 20, 20)
    plain = Lambda(lambda f, x: f(x).isfinite(), conv)  # Winograd's method spreads it further.
    fast = accel.compile(copy.deepcopy(plain), "tvm", work_dir=tmp_path)
    fast(x)
    spoiled = x.clone()
    spoiled[0, 3, 9, 9] = value
    with pytest.warns(accel.FallbackWarning):
        assert torch.equal(fast(spoiled), plain(spoiled))
    fast(x)
    assert (record(fast).precision, record(fast).moved) == ("auto", {})


def test_a_layer_moves_where_a_check_has_no_room(tmp_path, monkeypatch) -> None:
    plain, x = undoing_an_outlier(), torch.randn(4000, 256)
    fast = compiled(plain, work_dir=tmp_path)
    fast(x)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 4 * x.nbytes)
    monkeypatch.delattr(check, "reference")
    for _ in range(2):
        assert error(fast(x * OUTLIER), plain(x * OUTLIER)) < 1e-3


@pytest.mark.parametrize("position", [5, 12], ids=["prefill", "decode"])
def test_a_step_that_is_redone_leaves_the_cache_right(tmp_path, position: int) -> None:
    """Token 199 alone has an outlier, which the first keys and values must not notice."""
    plain = models.language_model().eval()
    first, embeddings = plain.model.layers[0], plain.model.embed_tokens.weight
    embeddings[:, 0], embeddings[199, 0] = 0, 0.2
    first.input_layernorm.weight[0] = 1e5
    for layer in (first.self_attn.q_proj, first.self_attn.k_proj, first.self_attn.v_proj):
        layer.weight[:, 0] /= 1e5
    tokens = torch.arange(3, 21)[None]
    tokens[0, position] = 199
    fast = compiled(plain, work_dir=tmp_path)
    fast.generate(tokens[:, :4], max_new_tokens=2)
    assert not record(fast).moved
    cache = fast(tokens[:, :10], logits_to_keep=1).past_key_values
    logits = [fast(tokens[:, at : at + 1], past_key_values=cache).logits for at in range(10, 18)]
    assert error(torch.cat(logits, 1), plain(tokens).logits[:, 10:]) < 2e-3
    assert record(fast).precision == "auto"
    assert record(fast).moved == {f"model.layers.0.self_attn.{x}_proj": "fp32" for x in "qkv"}
