"""PyTorch's dtypes under Relax's names."""

import torch

from accel.errors import UnsupportedError

# Relax has no complex type. Only PyTorch reads such values, so any type of that width will do.
COMPLEX = {"uint64": torch.complex64, "uint64x2": torch.complex128}
_SHARED = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
_DTYPES = {name: getattr(torch, name) for name in _SHARED} | COMPLEX
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def torch_dtype(name: str) -> torch.dtype:
    return _DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise UnsupportedError(f"the tvm backend does not compute in {dtype}")
    return _NAMES[dtype]


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that we compute in. Where speed is gained from 16 bits, a kernel packs them."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
