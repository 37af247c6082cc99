"""Compiles the C++ that Inductor wrote, with Inductor's own flags, in few compiler runs.

Most of a run's time goes on PyTorch's headers. So they are precompiled into the store, and each
run takes many kernels.
"""

from __future__ import annotations

import ast
import errno
import hashlib
import shlex
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._inductor.cpp_builder import (
    CppBuilder,
    CppTorchDeviceOptions,
    get_compiler_version_info,
    get_cpp_compiler,
    is_gcc,
)
from torch._inductor.cpu_vec_isa import pick_vec_isa

from accel import machine
from accel.errors import UnsupportedError
from accel.protocol import Context

_HEADER = "torch/csrc/inductor/cpp_prefix.h"
_KERNELS_PER_RUN = 12  # At least. Fewer would not repay a second compiler's start.


def separate(code: str) -> tuple[str, dict[str, str]]:
    """Split Inductor's module into Python that calls `native`, and C++ by symbol."""
    module, kernels = ast.parse(code), {}
    for statement in module.body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [types, text])
            ):
                kernel = ast.literal_eval(text)
                symbol = f"kernel_{hashlib.sha256(kernel.encode()).hexdigest()[:24]}"
                kernels[symbol] = kernel.replace(" kernel(", f" {symbol}(", 1)
                given = symbol, name.rstrip("_0123456789"), len(ast.literal_eval(types))
                statement.value = ast.parse(f"native{given}", mode="eval").body
    if "async_compile.triton" not in code:
        module.body = [each for each in module.body if "async_compile" not in ast.unparse(each)]
    # Importing what it does not use would add seconds to a warm start.
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    module.body = [
        each
        for each in module.body
        if not isinstance(each, ast.ImportFrom) or used & {a.asname or a.name for a in each.names}
    ]
    return ast.unparse(module) + "\n", kernels


class Toolchain:
    """Make it within `generate.scoped`."""

    def __init__(self) -> None:
        def command(**kind: Any) -> list[str]:
            options = CppTorchDeviceOptions(
                vec_isa=pick_vec_isa(), device_type="cpu", include_pytorch=False, **kind
            )
            builder = CppBuilder(name="out", sources="in", BuildOption=options, output_dir="/")
            words = shlex.split(builder.get_command_line())
            roles = {"in": "{source}", builder.get_target_file_path(): "{target}"}
            return [roles.get(word, word) for word in words]

        self._library = command(shared=True)
        self._header = command(precompiling=True) if is_gcc() else None
        self._version = get_compiler_version_info(get_cpp_compiler())

    def compile(
        self, kernels: Mapping[str, str], context: Context, key: object, folder: Path
    ) -> dict[str, Path]:
        """Return the library in `folder` that holds each kernel."""
        command = list(self._library)
        if self._header:
            facts = [self._header, self._version, torch.__version__, machine.instructions()]
            command.insert(1, f"-I{context.cached('headers', facts, self._precompile)}")
        # Products from Inductor's templates define helpers, whose names would clash.
        alone = [symbol for symbol, text in kernels.items() if "template" in text]
        plain = [symbol for symbol in kernels if symbol not in alone]
        runs = max(1, min(torch.get_num_threads(), len(plain) // _KERNELS_PER_RUN))
        shares = [*(plain[start::runs] for start in range(runs)), *([each] for each in alone)]

        def run(share: list[str]) -> dict[str, Path]:
            lines = "\n".join(kernels[symbol] for symbol in share).splitlines()
            first = next(number for number, line in enumerate(lines) if _HEADER in line)
            # GCC takes a precompiled header only once.
            text = "\n".join(x for n, x in enumerate(lines) if n == first or _HEADER not in x)
            file = folder / f"{hashlib.sha256(repr([key, text]).encode()).hexdigest()[:24]}.cpp"
            file.write_text(text, encoding="utf-8")
            _run(command, file, file.with_suffix(".so"))
            return dict.fromkeys(share, file.with_suffix(".so"))

        with ThreadPoolExecutor(runs) as pool:
            found = pool.map(run, filter(None, shares))
            return {symbol: path for each in found for symbol, path in each.items()}

    def _precompile(self, folder: Path) -> None:
        target = folder / f"{_HEADER}.gch"
        target.parent.mkdir(parents=True)
        _run(self._header or [], Path(torch.__file__).parent / "include" / _HEADER, target)


def _run(command: list[str], source: Path, target: Path) -> None:
    paths = {"{source}": str(source), "{target}": str(target)}
    done = subprocess.run(
        [paths.get(word, word) for word in command], capture_output=True, text=True
    )
    if done.returncode:
        if "No space left on device" in done.stderr:
            raise OSError(errno.ENOSPC, "No space left on device")
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise UnsupportedError(
            f"{command[0]} failed ({(errors or [f'status {done.returncode}'])[0]})"
        )
