"""A small model that needs every kernel family."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """A residual convolution, attention, a gated MLP and an upsampling, on odd sizes."""

    def __init__(self, width: int = 36) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.group_norm, self.layer_norm = nn.GroupNorm(4, width), nn.LayerNorm(width)
        self.conv, self.up = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, 70, 3, 1, 1)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.gated = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = x + self.conv(functional.silu(self.group_norm(x)))
        tokens = self.layer_norm(x.flatten(2).transpose(1, 2))
        heads = [f(tokens).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)]
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        value, gate = self.gated(mixed).chunk(2, dim=-1)
        x = x + (value * functional.gelu(gate)).transpose(1, 2).reshape(x.shape)
        return self.up(functional.interpolate(x, scale_factor=2.0))


def picture() -> Tensor:
    """More pixels than attention takes in fp32."""
    return torch.randn(2, 3, 17, 19)


def spelled_out_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    scores = q @ k.transpose(-1, -2) * 0.25 + mask
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v
