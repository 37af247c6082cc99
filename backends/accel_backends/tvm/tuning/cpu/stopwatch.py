"""Times one run of a kernel, with the caches as it finds them."""

from collections.abc import Iterable
from pathlib import Path

from ...kernels.builder import when
from .. import native


def write(symbols: Iterable[str], path: Path) -> Path:
    """An object file with a `timed_<symbol>` for each, which takes the kernel's arguments."""
    library = native.Library()
    for symbol in symbols:
        with library.timed(symbol) as frame:
            start = native.now()
            given = frame.handle, frame.arguments, frame.count, frame.result
            status = native.call(native.PREFIX + symbol, *given)
            frame.give(native.now() - start)
            with when(status != 0):
                native.fail()
    return library.write(path)
