"""Regions that are no submodule: the products that a layer's own Python asks of PyTorch.

A subclass of a convolution may keep frames between calls, and an attention processor may pick its
keys by their values. They run in Python, but their products can still be compiled.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn, overrides
from torch.nn import functional

from accel.guard import origins

_WITH_WEIGHTS = (
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d),
)


class Product(nn.Module):
    """A function that stands as a module, so that it can be a region."""

    label = "(product)"


class _OwnWeights(Product):
    def __init__(self, layer: nn.Module, function: Callable[..., Tensor], settings: list) -> None:
        super().__init__()
        self.function, self.settings = function, copy.deepcopy(settings)
        self._parameters = layer._parameters  # So it sees a parameter that is replaced.

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight, self.bias, *self.settings)


class _Attention(Product):
    label = "(attention)"

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return functional.scaled_dot_product_attention(*args, **kwargs)


def has_products(layer: nn.Module) -> bool:
    """Only these are watched, since a torch mode slows every operator."""
    if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        return origins.package_of(type(layer).forward) != "torch"
    return hasattr(layer, "processor")


class Catcher(overrides.TorchFunctionMode):
    """Hands a layer's products to `run`. `products` keeps them from one call to the next."""

    def __init__(
        self, layer: nn.Module, products: dict[str, Product], run: Callable[..., Tensor]
    ) -> None:
        self._layer, self._products, self._run = layer, products, run

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._run(self._product("attention", _Attention), args, kwargs or {})
        if function in _WITH_WEIGHTS and len(args) > 2 and not kwargs:
            (x, weight, bias, *settings), own = args, self._layer._parameters
            if weight is own.get("weight") and bias is own.get("bias", own):
                key = repr((id(own), function, settings))
                product = self._product(key, _OwnWeights, self._layer, function, settings)
                return self._run(product, (x,), {})
        return function(*args, **kwargs or {})

    def _product(self, key: str, kind: type[Product], *arguments: Any) -> Product:
        return self._products.get(key) or self._products.setdefault(key, kind(*arguments))


def uncaught() -> contextlib.AbstractContextManager[Any]:
    """Set any catcher aside, since no call is compiled under a torch mode."""
    is_on = type(overrides._get_current_function_mode()) is Catcher
    return overrides._pop_mode_temporarily() if is_on else contextlib.nullcontext()
