"""Regions within one layer, for a subclass of a convolution or of a linear layer.

Its `forward` may keep state, as a causal convolution keeps frames, and so run in Python. What that
asks of `super().forward` can still be compiled.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from accel.guard import origins
from accel.model.components import is_matrix

_FUNCTIONS = (
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d),
)


class Product(nn.Module):
    """A layer's own weight and bias, and the function that applies them."""

    def __init__(self, layer: nn.Module, function: Callable[..., Tensor], settings: tuple) -> None:
        super().__init__()
        self.function, self.settings = function, copy.deepcopy(settings)
        self._parameters = layer._parameters  # So it sees a parameter that is replaced.

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight, self.bias, *self.settings)


def has_own_product(layer: nn.Module) -> bool:
    """Under a torch mode, a region within it could not be compiled, so it must have none."""
    if not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        return False
    inner = (weight for child in layer.children() for weight in child.parameters())
    return origins.package_of(type(layer).forward) != "torch" and not any(map(is_matrix, inner))


class ProductCatcher(TorchFunctionMode):
    """Hands the layer's products to `run`, as an input, a function and its other arguments."""

    def __init__(self, layer: nn.Module, run: Callable[[Tensor, Any, tuple], Tensor]) -> None:
        self._parameters, self._run = layer._parameters, run

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _FUNCTIONS and len(args) > 2 and not kwargs:
            x, weight, bias, *settings = args
            own = self._parameters
            if weight is own.get("weight") and bias is own.get("bias", own):
                return self._run(x, function, tuple(settings))
        return function(*args, **kwargs or {})
