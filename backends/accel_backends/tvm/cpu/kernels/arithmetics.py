"""The product that serves each arithmetic."""

from ..formats import Arithmetic
from .int8_product import Int8Product
from .product import Product
from .thread import Worker

_PRODUCTS: dict[Arithmetic, type[Product]] = {
    "int8": Int8Product,
    "int16": Product,
    "fp32": Product,
}


def product_in(worker: Worker, arithmetic: Arithmetic, measured: bool = False) -> Product:
    return _PRODUCTS[arithmetic](worker, arithmetic, measured)
