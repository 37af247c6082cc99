"""The product that serves each arithmetic."""

from ..formats import Arithmetic
from .int8_product import Int8Product
from .paired_product import PairedProduct
from .product import Product
from .thread import Worker


def product_in(worker: Worker, arithmetic: Arithmetic, measured: bool = False) -> Product:
    if worker.isa.pairs(arithmetic):
        return PairedProduct(worker, arithmetic, measured)
    return (Int8Product if arithmetic == "int8" else Product)(worker, arithmetic, measured)
