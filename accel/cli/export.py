"""`accel export`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import accel
from accel.cli import flags
from accel.cli.examples import example_from_flags
from accel.cli.loading import load_from_flags


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "export",
        run,
        "accel export google/ddpm-cifar10-32 --format onnx --out exported",
        "accel export ./my-pipeline --format relax --size 512x768 --out exported",
    )
    parser.add_argument("--format", choices=["onnx", "relax"], default="onnx", help="default: onnx")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="made if need be")
    flags.add_overwrite(parser.add_argument)
    flags.add_prompt_flags(parser, files=False)
    flags.add_model_flags(parser, compiles=False)


def run(args: Namespace) -> None:
    """Write each component of a model as ONNX or as a Relax module, and print the paths."""
    model = load_from_flags(args)
    example = example_from_flags(model, args)
    if "max_new_tokens" in example:  # A file holds one graph, which a generation loop is not.
        example = {"input_ids": example["input_ids"], "use_cache": False}
    files = accel.export(
        model,
        args.out,
        args.format,
        example=example,
        components=args.components,
        work_dir=args.work_dir,
        overwrite=args.overwrite,
    )
    print(*files.values(), sep="\n")
