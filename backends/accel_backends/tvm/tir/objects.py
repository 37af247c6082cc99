"""Object files, kept in an archive and linked in this process's memory, with no C compiler."""

import tarfile
from collections.abc import Iterable
from pathlib import Path

import tvm_ffi
import tvm_ffi_orcjit

# TVM's RPC server takes this form too.
SUFFIX = ".tar"


def archive(objects: Iterable[Path], path: Path) -> Path:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as file:
        for number, each in enumerate(objects):
            with each.open("rb") as code:
                member = tarfile.TarInfo(f"{number}.o")
                member.size = each.stat().st_size
                file.addfile(member, code)
    return path


def read(path: Path) -> list[bytes]:
    with tarfile.open(path) as file:
        return [code.read() for code in map(file.extractfile, file) if code]


def load(path: Path) -> tvm_ffi.Module:
    """The file may change or go afterwards. The code lives as long as the module does."""
    return tvm_ffi_orcjit.default_session().load_module(read(path))
