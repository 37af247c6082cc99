"""`accel compile`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

import accel
from accel.cli import flags
from accel.cli.loading import compile_from_flags, load_from_flags
from accel.cli.request import Request, accepts


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "compile",
        run,
        "accel compile ./my-pipeline --size 512x768",
        "accel compile google/ddpm-cifar10-32 --target 'llvm -mcpu=cascadelake' --work-dir builds",
    )
    flags.add_model_flags(parser)


def run(args: Namespace) -> None:
    """Build a pipeline ahead of its first picture, and print the report."""
    pipe = load_from_flags(args)
    # The prompt's words do not change a build.
    request = replace(Request.from_flags(args), prompt="" if accepts(pipe, "prompt") else None)
    compile_from_flags(pipe, args, example=request.arguments(pipe))
    print(accel.report(pipe))
