"""What a call gave, and how far that is from what eager gave."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils._pytree import tree_leaves

from accel.dispatch.check import relative_error
from accel.model.components import is_pipeline


@dataclass(frozen=True)
class Output:
    values: list[torch.Tensor]  # For text, the logits of the first new token.
    is_picture: bool = False  # Then the values lie between 0 and 1.
    tokens: torch.Tensor | None = None

    @classmethod
    def of(
        cls, model: Any, example: Mapping[str, Any], result: Any, logits: list[torch.Tensor] | None
    ) -> Output:
        if logits is not None:
            prompt = example.get("input_ids", example.get("inputs"))
            start = 0 if prompt is None else prompt.shape[1]
            tokens = getattr(result, "sequences", result)[:, start:]
            return cls(_tensors(logits), tokens=tokens.cpu())
        if not is_pipeline(model):
            return cls(_tensors(result))
        draws = hasattr(result, "images") or hasattr(result, "frames") or type(result) is tuple
        # As one tensor, so that the error of a batch is that of all its pixels.
        pixels = [each.flatten() for each in _tensors(result[0] if draws else result)]
        is_picture = draws and example.get("output_type") != "latent"
        return cls([torch.cat(pixels)] if pixels else [], is_picture)

    def relative_error(self, eager: Output) -> float | None:
        return relative_error(self.values, eager.values) if eager.values else None

    def psnr(self, eager: Output) -> float | None:
        shapes = [[each.shape for each in output.values] for output in (self, eager)]
        if not (self.is_picture and self.values) or shapes[0] != shapes[1]:
            return None
        squared = float((self.values[0] - eager.values[0]).double().square().mean())
        return -10 * math.log10(squared) if squared else math.inf

    def token_agreement(self, eager: Output) -> float | None:
        """The share of new tokens before the first difference. Later ones follow another text."""
        if self.tokens is None or eager.tokens is None:
            return None
        shorter, longer = sorted([self.tokens.shape[1], eager.tokens.shape[1]])
        same = self.tokens[:, :shorter] == eager.tokens[:, :shorter]
        return int(same.cumprod(1).sum()) / (len(same) * longer)


def _tensors(result: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(result):
        if isinstance(leaf, Image):
            leaf = np.asarray(leaf, dtype=np.float32) / 255
        if isinstance(leaf, np.ndarray) and np.issubdtype(leaf.dtype, np.number):
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, torch.Tensor):
            is_half = leaf.dtype in (torch.float16, torch.bfloat16)
            found.append(leaf.detach().to("cpu", torch.float32 if is_half else None, copy=True))
    return found
