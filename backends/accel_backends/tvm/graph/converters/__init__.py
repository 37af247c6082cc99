"""The ATen operators that become Relax's own. A converter returns None to leave one to PyTorch."""

from . import attention, convolutions, layers, norms, pointwise, views
from .table import Call

__all__ = ["CONVERTERS", "Call"]

_FILES = views, pointwise, layers, convolutions, norms, attention
CONVERTERS = {name: converter for file in _FILES for name, converter in file.TABLE.items()}
