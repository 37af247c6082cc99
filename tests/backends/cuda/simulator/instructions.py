"""The PTX instructions that NVRTC makes of our kernels. Approximate ones are exact here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from .memory import require

WARP = 32
TF32_BITS = 0xFFFFE000
INSTRUCTIONS: dict[str, Callable] = {}


@functools.cache
def dtype_of(kind: str) -> np.dtype:
    if kind == "pred":
        return np.dtype(bool)
    return np.dtype({"s": "i", "u": "u", "b": "u", "f": "f"}[kind[0]] + str(int(kind[1:]) // 8))


def instruction(function: Callable) -> Callable:
    INSTRUCTIONS[function.__name__.lstrip("_")] = function
    return function


def _plain(function: Callable, grid, modifiers, out, *operands) -> None:
    require(not {"sat", "cc", "rm", "rp", "rz"} & {*modifiers}, "a modifier that is not simulated")
    grid.set(out, function(*(grid.get(operand, modifiers[-1]) for operand in operands)))


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


for _name, _function in {
    "abs": np.abs,
    "add": operator.add,
    "and": operator.and_,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda address: address,
    "div": _quotient,
    "ex2": np.exp2,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "max": np.fmax,
    "min": np.fmin,
    "neg": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sub": operator.sub,
    "xor": operator.xor,
}.items():
    INSTRUCTIONS[_name] = functools.partial(_plain, _function)


@instruction
def _mov(grid, modifiers, out, source):
    bits = int(modifiers[-1][1:]) // 2 if modifiers[-1] != "pred" else 0
    if isinstance(out, tuple):
        for i, half in enumerate(out):
            if half != "_":
                grid.set(half, grid.get(source, modifiers[-1]) >> (i * bits))
    elif isinstance(source, tuple):
        low, high = (grid.get(half, f"u{bits}").astype(np.uint64) for half in source)
        grid.set(out, low | high << bits)
    else:
        grid.set(out, grid.get(source, modifiers[-1]))


def _product(grid, modifiers, a, b):
    a, b = grid.get(a, modifiers[-1]), grid.get(b, modifiers[-1])
    if modifiers[0] not in ("wide", "hi"):
        return a * b
    whole = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return whole if modifiers[0] == "wide" else (whole >> 8 * a.itemsize).astype(a.dtype)


@instruction
def _mul(grid, modifiers, out, a, b):
    grid.set(out, _product(grid, modifiers, a, b))


@instruction
def _mad(grid, modifiers, out, a, b, c):
    product = _product(grid, modifiers, a, b)
    grid.set(out, product + grid.get(c, f"{modifiers[-1][0]}{8 * product.itemsize}"))


def _shift(function, grid, modifiers, out, value, count):
    value = grid.get(value, modifiers[-1])
    grid.set(out, function(value, np.minimum(grid.get(count, "u32"), 64).astype(value.dtype)))


INSTRUCTIONS["shl"] = functools.partial(_shift, operator.lshift)
INSTRUCTIONS["shr"] = functools.partial(_shift, operator.rshift)


@instruction
def _bfe(grid, modifiers, out, value, start, length):
    value, start, length = grid.get(value, modifiers[-1]), int(start), int(length)
    bits = 8 * value.itemsize
    grid.set(out, value << (bits - start - length) >> (bits - length))


@instruction
def _bfi(grid, modifiers, out, field, base, start, length):
    field, base = grid.get(field, modifiers[-1]), grid.get(base, modifiers[-1])
    mask = base.dtype.type((2 ** int(length) - 1 << int(start)) % 2 ** (8 * base.itemsize))
    grid.set(out, base & ~mask | field << int(start) & mask)


@instruction
def _setp(grid, modifiers, out, a, b):
    test, kind = modifiers
    a, b = grid.get(a, kind), grid.get(b, kind)
    unordered = (a != a) | (b != b)
    holds = getattr(operator, test[:2])(a, b)
    grid.set(out, holds | unordered if test[2:] == "u" else holds & ~unordered)


@instruction
def _selp(grid, modifiers, out, a, b, choice):
    a, b = grid.get(a, modifiers[-1]), grid.get(b, modifiers[-1])
    grid.set(out, np.where(grid.get(choice, "pred"), a, b))


def _rounded(kind: str, value: np.ndarray) -> np.ndarray:
    if kind == "f16x2":
        return value.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@instruction
def _cvt(grid, modifiers, out, *operands):
    *rounding, to, source = modifiers
    require(rounding in ([], ["rn"], ["rna"], ["rni"]), "a rounding that is not simulated")
    values = [grid.get(operand, source) for operand in operands]
    values = [np.rint(values[0])] if rounding == ["rni"] else values
    if to == "tf32":
        bits = values[0].view(np.uint32)
        grid.set(out, np.where(np.isfinite(values[0]), bits + 0x1000 & TF32_BITS, bits))
    elif to.endswith("x2"):
        grid.set(out, _rounded(to, values[0]) << 16 | _rounded(to, values[1]))
    else:
        grid.set(out, values[0].astype(dtype_of(to)))


def _as_tuple(operand) -> tuple:
    return operand if isinstance(operand, tuple) else (operand,)


@instruction
def _ld(grid, modifiers, out, address):
    dtype, out, who = dtype_of(modifiers[-1]), _as_tuple(out), np.flatnonzero(grid.active)
    values = np.zeros((grid.count, len(out)), f"u{dtype.itemsize}")
    if modifiers[0] == "param":
        values[:] = grid.arguments[address.strip("[]")]
    elif modifiers[0] == "shared":
        values[who] = grid.shared.load(who, grid.address(address, "u32")[who], len(out))
    else:
        values[who] = grid.memory.load(grid.address(address, "u64")[who], dtype.itemsize, len(out))
    for register, column in zip(out, values.T, strict=True):
        grid.set(register, column.copy().view(dtype))


@instruction
def _st(grid, modifiers, address, sources):
    who, kind = np.flatnonzero(grid.active), f"u{modifiers[-1][1:]}"
    values = np.stack([grid.get(source, kind)[who] for source in _as_tuple(sources)], axis=1)
    if modifiers[0] == "shared":
        grid.shared.store(who, grid.address(address, "u32")[who], values)
    else:
        grid.memory.store(grid.address(address, "u64")[who], values)
        grid.unfenced[who] = True


@instruction
def _fence(grid, modifiers):
    grid.unfenced[grid.active] = False


@instruction
def _atom(grid, modifiers, out, address, limit):
    """Blocks take their tickets in a random order, and must have published what they stored."""
    require("inc" in modifiers, "an atomic operation that is not simulated")
    who, tickets = np.flatnonzero(grid.active), np.zeros(grid.count, np.uint32)
    unfenced = grid.unfenced.reshape(-1, grid.kernel.threads).any(axis=1)
    require(not unfenced[who // grid.kernel.threads].any(), "a ticket before a fence")
    addresses, limits = grid.address(address, "u64"), grid.get(limit, "u32")
    for thread in np.random.default_rng().permutation(who):
        counter = grid.memory.span(at := int(addresses[thread]), at + 4).view(np.uint32)
        tickets[thread] = counter[0]
        counter[0] = 0 if counter[0] >= limits[thread] else counter[0] + 1
    grid.set(out, tickets)


@instruction
def _cp(grid, modifiers, *operands):
    if modifiers[1] == "commit_group":
        grid.shared.groups += grid.active
    elif modifiers[1] == "wait_group":
        grid.shared.await_copies(grid.active, int(operands[0]))
    else:
        target, source, size, wanted = operands
        who = np.flatnonzero(grid.active)
        wanted = grid.get(wanted, "u32")[who]
        require(size == "16" and not (wanted & ~np.uint32(16)).any(), "a partial copy")
        values = grid.memory.load(grid.address(source, "u64")[who], 4, 4)
        values[wanted == 0] = 0
        grid.shared.start_copy(who, grid.address(target, "u32")[who], values)


@instruction
def _bar(grid, modifiers, number):
    grid.shared.barrier(grid.active[:: grid.kernel.threads])


@instruction
def _shfl(grid, modifiers, out, value, lanes, clamp, members):
    require(
        modifiers[1] == "bfly" and (grid.get(clamp, "u32")[grid.active] == WARP - 1).all(),
        "a shuffle",
    )
    partners = np.arange(grid.count) ^ grid.get(lanes, "u32") % WARP
    grid.set(out, grid.get(value, "u32")[partners])


@instruction
def _ldmatrix(grid, modifiers, out, address):
    """Lanes 8i to 8i + 7 name the rows of matrix i. A lane gets word lane % 4 of row lane // 4."""
    who, rows = np.flatnonzero(grid.active), np.zeros((grid.count, 4), np.uint32)
    rows[who] = grid.shared.load(who, grid.address(address, "u32")[who], 4, by_warp=True)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    if "trans" in modifiers:
        matrices = matrices.swapaxes(2, 3)
    for i, register in enumerate(out):
        grid.set(register, np.ascontiguousarray(matrices[:, i]).view(np.uint32).ravel())


@instruction
def _mma(grid, modifiers, out, left, right, sums):
    """Each register is an 8-row matrix, of which four neighbouring lanes hold a row."""

    def matrix(register: str) -> np.ndarray:
        bits = np.ascontiguousarray(grid.get(register, "u32"))
        if "bf16" in modifiers:
            values = (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif "f16" in modifiers:
            values = bits.view(np.float16)
        else:
            values = (bits & TF32_BITS).view(np.float32)
        return values.astype(np.float32).reshape(grid.count // WARP, 8, -1)

    a0, a1, a2, a3 = map(matrix, left)
    a = np.concatenate([np.concatenate([a0, a2], 2), np.concatenate([a1, a3], 2)], 1)
    product = a @ np.concatenate([matrix(register) for register in right], 2).swapaxes(1, 2)
    parts = (product[:, top : top + 8, odd::2].ravel() for top in (0, 8) for odd in (0, 1))
    totals = [part + grid.get(c, "f32") for part, c in zip(parts, sums, strict=True)]
    for register, total in zip(out, totals, strict=True):
        grid.set(register, total)
