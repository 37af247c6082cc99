"""Puts a step's keys and values into the KV cache, and gives the queries that then read it.

With rotary embeddings, queries and keys are first turned: for halves x₁ and x₂ of a head,
(x₁ cos - x₂ sin, x₂ cos + x₁ sin). `accel.kv_cache.Pool` describes the cache's tensors.
"""

from dataclasses import dataclass

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..conventions import CACHE
from .functions import sigmoid
from .launch import Launch
from .thread import Pointer, Worker, divide, let

# Stands for no window: the mask's floats could not count more places.
ENDLESS = 2**24


def _field(worker: Worker, token: Expr, number: int) -> Expr:
    word = (worker.tensors["tokens"].row(0, token) + number).scalar()
    return let(tirx.Cast("int64", tirx.reinterpret("int32", word)))


def place_of(worker: Worker, token: Expr) -> tuple[Expr, Expr, Expr]:
    """A token's family, sequence and slot. All are -1 for padding."""
    family, sequence, slot = (_field(worker, token, number) for number in range(3))
    return family, sequence, slot


def window_start(worker: Worker, token: Expr) -> Expr:
    """The first place in the text that a token sees. It sees no slot below this either."""
    return let(tirx.max(_field(worker, token, 3) - worker.sizes.window + 1, index(0)))


def capped(worker: Worker, scores: Expr, cap: float) -> Expr:
    """cap tanh(scores / cap)."""
    return sigmoid(worker, let(scores * (2 / cap))) * (2 * cap) - cap if cap else scores


@dataclass(frozen=True)
class CacheAppend:
    key_size: int
    value_size: int
    rotary: bool

    def emit(self, worker: Worker) -> None:
        n, tensors = worker.sizes, worker.tensors
        with loop(*worker.share(n.tokens * n.key_heads)) as task:
            token, head = divide(task, n.key_heads)
            with loop(head * n.group, (head + 1) * n.group) as query_head:
                out = tensors["out"].row(0, token) + query_head * self.key_size
                self._turn(worker, token, tensors["q"].row(token, query_head), out)
            family, _, slot = place_of(worker, token)
            with when(slot >= 0):
                key = tensors["keys"].row(family, head) + slot * self.key_size
                self._turn(worker, token, tensors["k"].row(token, head), key)
                value = tensors["values"].row(family, head) + slot * self.value_size
                _copy(worker, tensors["v"].row(token, head), value, self.value_size)

    def _turn(self, worker: Worker, token: Expr, source: Pointer, target: Pointer) -> None:
        if not self.rotary:
            return _copy(worker, source, target, self.key_size)
        half = self.key_size // 2
        cos, sin = (worker.tensors[name].row(token) for name in ("cos", "sin"))
        with worker.columns(0, half, half % worker.isa.lanes != 0) as (at, mask):
            for mine, other, sign in ((at, at + half, -1.0), (at + half, at, 1.0)):
                straight = (source + mine).load(mask) * (cos + mine).load(mask)
                crossed = (source + other).load(mask) * sign * (sin + mine).load(mask)
                (target + mine).store(straight + crossed, mask)


def _copy(worker: Worker, source: Pointer, target: Pointer, size: int) -> None:
    with worker.columns(0, size, size % worker.isa.lanes != 0) as (at, mask):
        (target + at).store((source + at).load(mask), mask)


def cache_append(kernel: CacheAppend, tokens: int, heads: int, key_heads: int) -> Launch:
    inputs = (*CACHE, "q", "k", "v", *(("cos", "sin") if kernel.rotary else ()))
    sizes = dict(tokens=tokens, key_heads=key_heads, group=heads // key_heads)
    return Launch(kernel, inputs, (1, tokens, heads * kernel.key_size), sizes)
