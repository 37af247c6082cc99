"""The ATen operators that become Relax's own. A converter returns None to leave one to PyTorch."""

from . import attention, layers, norms, pointwise, views
from .table import Call

__all__ = ["CONVERTERS", "Call"]

CONVERTERS = views.TABLE | pointwise.TABLE | layers.TABLE | norms.TABLE | attention.TABLE
