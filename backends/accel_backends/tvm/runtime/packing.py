"""Packs a layer's weights as `formats` describes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..formats import NORM, SQUARES_FLOOR, VALUES_PER_WORD, Arithmetic
from ..schemes import SCHEMES

# Few enough to stay in the cache through the steps below.
CHUNK_VALUES = 2**19


def pack(
    weight: Tensor,
    out: Tensor,
    arithmetic: Arithmetic,
    scheme: str | None,
    parts: int,
    panel: int,
    channels: int,
) -> None:
    """Write (columns, channels, height, width) weights to `out`, padded to `channels`."""
    per_word, taps = VALUES_PER_WORD[arithmetic], weight[0, 0].numel()
    transform = None
    if scheme:
        filters = SCHEMES[scheme].filter_transform
        transform = torch.from_numpy(np.kron(filters, filters)).float()
    points = 1 if transform is None else len(transform)
    words = channels // per_word * (1 if scheme else taps)
    packed = out.view(-1, parts, points, words + 1, panel)
    at_once = max(1, CHUNK_VALUES // (points * words * per_word * panel))
    for part, columns in enumerate(weight.flatten(2).chunk(parts)):
        for source, target in zip(
            columns.split(at_once * panel), packed[:, part].split(at_once), strict=True
        ):
            count = len(target)
            missing = channels - source.shape[1], count * panel - len(source)
            if any(missing):
                source = functional.pad(source, (0, 0, 0, missing[0], 0, missing[1]))
            values = source.reshape(count, panel, -1, per_word, taps).permute(0, 4, 2, 1, 3)
            values = values.clone(memory_format=torch.contiguous_format).view(count, taps, -1)
            if transform is not None:
                values = transform @ values
            _store(values.view(count, points, words, panel * per_word), target, arithmetic)


def _store(values: Tensor, target: Tensor, arithmetic: Arithmetic) -> None:
    if arithmetic == "fp32":
        target[:, :, :-1] = values
        return
    squares = values.square().sum(2).unflatten(-1, (-1, 2)).sum(-1)
    scales = (squares + SQUARES_FLOOR).sqrt() / NORM
    target[:, :, -1] = scales
    values *= scales.reciprocal().repeat_interleave(2, -1).unsqueeze(2)
    target.view(torch.int16)[:, :, :-1] = values.round_()
