"""The kernels over a KV cache, and PyTorch's form of them, against attention spelled out."""

import random

import numpy as np
import pytest
import torch

from accel import kv_cache
from tests.backends.tvm.harness import Harness, Lambda, error

TOKENS = 24


def filled_pool(rng: random.Random, shape: tuple[int, int, int], decoding: bool) -> kv_cache.Pool:
    """Five sequences in three families, one of which sees nothing, and some padding."""
    pool = kv_cache.Pool(3, 5, 9000, TOKENS, torch.empty(0))
    for tensor in pool.layer(0, *shape):
        tensor.normal_()
    places = torch.arange(pool.mask.shape[1]) * 3 // 4  # As if other beams had the other slots.
    pool.mask.copy_(torch.where(torch.rand(pool.mask.shape) < 0.3, -torch.inf, places))
    pool.mask[3] = -torch.inf
    free, table = [0, rng.randint(1, 400), rng.randint(2500, 8000)], []
    for sequence, family in enumerate([0, 1, 1, 1, 2]):
        for _ in range(1 if decoding else rng.randint(2, 4)):
            table.append((family, sequence, free[family], places[free[family]]))
            free[family] += 1
    pool.place(np.array(table))
    return pool


def spelled_out(pool: kv_cache.Pool, q, k=None, v=None, bias=None, window=0, cap=0.0):
    keys, values = (tensor.clone() for tensor in pool.layers[0])
    out, group = torch.zeros(*q.shape[:2], values.shape[3]), q.shape[1] // keys.shape[1]
    for token, (family, sequence, slot, place) in enumerate(pool.tokens.tolist()):
        if slot < 0:
            continue
        if k is not None:
            keys[family, :, slot], values[family, :, slot] = k[token], v[token]
        seen = (x[family, :, : slot + 1].repeat_interleave(group, 0) for x in (keys, values))
        scores = torch.einsum("hc,hsc->hs", q[token], next(seen)) * 0.3
        scores = cap * (scores / cap).tanh() if cap else scores
        places = pool.mask[sequence, : slot + 1]
        if bias is not None:
            scores += bias[:, places.clamp(min=0).long()]
        scores[:, places <= (place - window if window else -1)] = -torch.inf
        out[token] = torch.einsum("hs,hsc->hc", scores.softmax(-1).nan_to_num(), next(seen))
    return out, keys, values


def check(
    harness: Harness,
    seed: int,
    decoding: bool,
    key_size: int,
    value_size: int,
    biased: bool = False,
    cross: bool = False,
    **settings: float,
) -> None:
    rng = random.Random(seed)
    key_heads, group = rng.randint(1, 3), rng.randint(1, 4)
    shapes = (key_heads * group, key_size), (key_heads, key_size), (key_heads, value_size)
    inputs = [torch.randn(TOKENS, *shape) for shape in shapes][: 1 if cross else 3]
    inputs += [torch.randn(key_heads * group, 7000)] * biased

    def attend(q, k=None, v=None, bias=None):
        if cross:
            return kv_cache.cross_attend(q, 0, key_heads, value_size, 0.3, 0.0)
        return kv_cache.attend(q, k, v, 0, 0.3, decoding, **settings, bias=bias)

    module, source = Lambda(attend), kv_cache.encoded if cross else kv_cache.current
    built = harness.build(module, *inputs)
    assert built.steps[not cross] == ("DecodeAttention" if decoding else "PrefillAttention")
    for run in (lambda: built(*inputs)[0], lambda: module(*inputs)) * 2:
        pool = filled_pool(rng, (key_heads, key_size, value_size), decoding)
        expected, *stored = spelled_out(pool, *inputs, **settings)
        token = source.set(pool)
        try:
            assert error(run(), expected) < 1e-5
        finally:
            source.reset(token)
        assert all(map(torch.equal, pool.layers[0], stored))


@pytest.mark.parametrize("decoding", [False, True])
def test_a_window_and_a_cap(harness: Harness, decoding: bool) -> None:
    check(harness, 5, decoding, 16, 16, biased=decoding, window=211, cap=1.5)


def test_cross_attention(harness: Harness) -> None:
    check(harness, 64, True, 64, 64, cross=True)


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(("key_size", "value_size"), [(64, 64), (13, 75)])
def test_attention(harness: Harness, decoding: bool, key_size: int, value_size: int) -> None:
    check(harness, key_size, decoding, key_size, value_size)


@pytest.mark.parametrize("decoding", [False, True])
def test_the_other_vector_width(harness: Harness, other_width: int, decoding: bool) -> None:
    check(harness, 0, decoding, 24, 24)
