"""Runs the kernels that pack weights, where it can on the checkpoint's own bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from accel.protocol import Encoded, Weight

from ...runtime.layout import ceil_div
from ...runtime.memory import Memory
from ...runtime.plan import Operation
from ...runtime.weights import follow, read
from ..conventions import BLOCKS, PER_CALL
from .kernels import Kernels
from .table import Table

# Takes an arithmetic, a scheme and a format, and gives the kernel that packs it, with its symbol.
Packers = Callable[[Any, Any, str], tuple[Kernels, str]]
_WHOLE_ROW_BITS = 62


class Piece(NamedTuple):
    """Some rows of a weight."""

    name: str
    start: int
    stop: int


class Packer:
    """A packer for `repeated` use reads 16-bit weights as they lie, which needs another kernel."""

    def __init__(self, kernels: Kernels, packers: Packers, repeated: bool = False) -> None:
        self._kernels, self._packers, self._repeated = kernels, packers, repeated
        # One layer after another goes through these, since fresh pages are slow to get.
        self._buffers = {"scratch": Memory(0), "staged": Memory(0)}

    def __call__(
        self, recipe: Sequence[Operation], weights: Mapping[str, Weight], out: torch.Tensor
    ) -> None:
        launch, first, once = recipe[-1].attrs, 0, not self._repeated
        if (pieces := pieces_of(recipe)) is None:
            value = follow(recipe[:-1], weights, once)[0]
            self._pack(launch, self._plain(value), range(len(value)), 0, out)
        for name, start, stop in pieces or ():
            source = readable(weights[name], launch) or self._plain(read(weights[name], once))
            self._pack(launch, source, range(start, stop), first, out)
            first += stop - start

    def _plain(self, value: torch.Tensor) -> Encoded:
        name = str(value.dtype).removeprefix("torch.")
        is_whole = name in BLOCKS and value[0].numel() % BLOCKS[name].values == 0
        if (name == "float32" or (self._repeated and is_whole)) and _is_dense(value):
            return Encoded(name, (value,))
        staged = self._buffer("staged", value.numel()).view(value.shape)
        return Encoded("float32", (staged.copy_(value),))

    def _buffer(self, use: str, floats: int) -> torch.Tensor:
        if self._buffers[use].size < 4 * floats:
            self._buffers[use] = Memory(4 * floats)
        return self._buffers[use].bytes[: 4 * floats].view(torch.float32)

    def _pack(
        self, launch: Mapping[str, Any], source: Encoded, rows: range, first: int, out: torch.Tensor
    ) -> None:
        """`rows` of the source are the layer's columns from `first` on, through all its parts."""
        kernels, symbol = self._kernels, launch["symbol"]
        if source.format != "float32":
            kernels, symbol = self._packers(launch["arithmetic"], launch["scheme"], source.format)
        data, (_, products, size) = source.parts[0], launch["shape"]
        scaling, held = _scaling(source)
        # `data_ptr` on a model's weight would count as a write to it.
        address = torch._C._data_address(data) + data.storage_offset() * data.itemsize  # type: ignore[attr-defined]
        stride = data[0].numel() * (1 if source.format == "float32" else data.itemsize)
        workers = torch.get_num_threads()
        scratch = self._buffer("scratch", launch["scratch"] * workers).data_ptr()
        while rows:
            part, column = divmod(first, launch["columns"])
            count = min(len(rows), launch["columns"] - column)
            sizes = dict(panels=ceil_div(count, launch["panel"]), parts=1, columns=count)
            sizes |= dict(first_row=rows.start, **scaling)
            numbers = [
                *(sizes.get(name, 0) for name in PER_CALL),
                *launch["numbers"][len(PER_CALL) :],
            ]
            target = out.data_ptr() + 4 * (column // launch["panel"] * products + part) * size
            table = Table(kernels.entry, [({**launch, "symbol": symbol, "numbers": numbers}, 2)])
            table.write(0, [(address, (0, stride)), (target, (products * size, size))])
            table.bind(range(1), scratch, workers)()
            rows, first = rows[count:], first + count
        del held


def rows_of(recipe: Sequence[Operation]) -> list[Piece] | None:
    """The runs of rows that a recipe packs, if it only joins them."""
    return _rows(recipe, recipe[recipe[-1].args[0]])


def pieces_of(recipe: Sequence[Operation]) -> list[Piece] | None:
    """`rows_of` a recipe, if each run starts a panel."""
    pieces, launch, first = rows_of(recipe), recipe[-1].attrs, 0
    for piece in pieces or ():
        if first % launch["columns"] % launch["panel"]:
            return None
        first += piece.stop - piece.start
    return pieces


def _rows(recipe: Sequence[Operation], step: Operation) -> list[Piece] | None:
    if step.op == "weight":
        return (
            [Piece(step.attrs["name"], 0, step.attrs["shape"][0])] if step.attrs["shape"] else None
        )
    operands = [_rows(recipe, recipe[arg]) for arg in step.args]
    if not (operands and all(operands)):
        return None
    pieces = [piece for operand in operands for piece in operand or ()]
    if step.op == "strided_slice" and step.attrs["axes"][0] == 0 and len(pieces) == 1:
        name, start, _ = pieces[0]
        return [Piece(name, start + step.attrs["begin"][0], start + step.attrs["end"][0])]
    rows = sum(piece.stop - piece.start for piece in pieces)
    keeps_rows = (
        (step.op == "astype" and step.attrs["dtype"] == "float32")
        or (step.op == "concat" and step.attrs["axis"] == 0)
        or (step.op == "reshape" and [*step.attrs["shape"][:1]] == [rows])
    )
    return pieces if keeps_rows else None


def readable(weight: Weight, launch: Mapping[str, Any]) -> Encoded | None:
    """A quantised weight's own form, if a kernel can decode it."""
    encoded: Encoded | None = getattr(weight, "encoded", None)
    if not (encoded and encoded.format in BLOCKS and _is_dense(encoded.parts[0])):
        return None
    block, length = BLOCKS[encoded.format], launch["length"]
    if length % block.values or encoded.parts[0][0].nbytes * block.values != length * block.bytes:
        return None
    if encoded.format == "int8":
        data, scales = encoded.parts[:2]
        if scales.ndim != 2 or len(scales) not in (1, len(data)):
            return None
        group = length // scales.shape[1]
        if group != length and (group < block.values or group.bit_count() > 1):
            return None
    return encoded


def _scaling(source: Encoded) -> tuple[dict[str, int], object]:
    """The sizes that lead to the scales and zero points of "int8", and what holds their memory."""
    if source.format != "int8":
        return {}, None
    data, scales, *zeros = source.parts
    both = torch.zeros(2, len(data), groups := scales.shape[1], dtype=torch.float32, device="cpu")
    for target, values in zip(both, (scales, *zeros), strict=False):
        target.copy_(values)
    bits = int(math.log2(data.shape[1] // groups)) if groups > 1 else _WHOLE_ROW_BITS
    addresses = dict(scales=both[0].data_ptr(), zeros=both[1].data_ptr())
    return dict(groups=groups, group_bits=bits, **addresses), both


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
