"""The `accel` command.

Each command's module has `register` and `run`. They import torch and diffusers only inside `run`,
so that help and mistakes in the arguments are answered at once.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from accel.cli import bench, cache, compile, doctor, export, generate, profile, tune
from accel.cli.quiet import without_import_noise
from accel.errors import AccelError

_COMMANDS = (generate, compile, tune, export, bench, profile, doctor, cache)
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """In one line, since a command's usage would bury it under twenty."""
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="accel",
        description="Compile, run and measure diffusers pipelines and transformers models.",
        epilog="examples:\n  accel generate google/ddpm-cifar10-32 --steps 50 --out cifar.png",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A prompt may not fit its encoding.
    try:
        with without_import_noise():
            args.run(args)
    except (AccelError, OSError) as error:
        print(f"accel: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("accel: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
