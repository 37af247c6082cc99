"""`accel compile`."""

from __future__ import annotations

import copy
from argparse import Namespace

import accel
from accel.cli import flags
from accel.cli.examples import example_from_flags
from accel.cli.loading import compile_from_flags, is_export, load_from_flags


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
    """Build a model or a Relax export ahead of its first use, and print the report."""
    if is_export(args):
        from accel.tools.exporting import relax

        settings = args.backend, args.target, args.precision, args.components, dict(args.option)
        print(relax.build(args.model, *settings, args.work_dir))
        return
    from accel.model import calling
    from accel.model.components import is_pipeline
    from accel.tools import validation

    model = load_from_flags(args)
    example = example_from_flags(model, args)
    if args.target is None:  # A build for other hardware is not run here.
        validation.require_memory(model, [example], compiled=True)
    compile_from_flags(model, args, example=example)
    # The example never runs a bare model, whose regions or whose rejection of the size need that.
    if not is_pipeline(model) and not all(x.artifacts for x in accel.report(model).values()):
        # A shallow copy is not compiled, so it runs without the target's hardware.
        with calling.blaming_the_example(model):
            calling.run(model if args.target is None else copy.copy(model), example)
    print(accel.report(model))
