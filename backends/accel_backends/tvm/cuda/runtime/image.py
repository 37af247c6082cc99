"""A compiled kernel as one file: machine code for one generation, and then PTX for later ones.

The machine code is an ELF file, which says where it ends, so the driver can be given the whole.
"""

import re

SUFFIX = ".kernel"


def joined(cubin: bytes, ptx: bytes) -> bytes:
    return b"\0".join((cubin, ptx.rstrip(b"\0"), b""))


def ptx_of(image: bytes) -> bytes:
    """With its closing zero."""
    return image[image.rindex(b"\0", 0, -1) + 1 :]


def loadable(image: bytes, capability: int) -> tuple[bytes, tuple[int, int]]:
    """What to load on a GPU, and the oldest CUDA whose driver takes that."""
    ptx = ptx_of(image)
    found = re.search(rb"release (\d+)\.(\d+).*?\.target sm_(\d+)", ptx, re.DOTALL)
    assert found
    major, minor, built_for = map(int, found.groups())
    # The Orin's 8.7 runs no other's machine code. A driver runs that of any minor release.
    if built_for == capability or (built_for // 10 == capability // 10 and capability != 87):
        return image, (major, 0)
    return ptx, (major, minor)
