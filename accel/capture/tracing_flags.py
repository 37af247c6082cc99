"""What `torch.compiler.is_compiling` and `is_exporting` answer during a trace.

Where PyTorch keeps the flags differs between releases, so only its own context sets them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._export.utils import _compiling_state_context

_raised: contextlib.ExitStack | None = None  # Traces take turns.


@contextlib.contextmanager
def raised() -> Iterator[None]:
    """Libraries then leave out checks of values, which fake tensors lack."""
    global _raised
    outer = _raised
    try:
        with contextlib.ExitStack() as _raised:
            _raised.enter_context(_compiling_state_context())
            yield
    finally:
        _raised = outer


@contextlib.contextmanager
def lowered() -> Iterator[None]:
    """Hide the trace from user code, whose path for tracers may compute something else."""
    assert _raised
    _raised.close()
    try:
        yield
    finally:
        _raised.enter_context(_compiling_state_context())
