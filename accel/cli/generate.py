"""`accel generate`."""

from __future__ import annotations

import secrets
from argparse import Namespace
from pathlib import Path

from accel.cli import flags
from accel.cli.loading import compile_from_flags, load_from_flags
from accel.cli.output import Output
from accel.cli.prompts import read_prompts
from accel.cli.request import Request


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "generate",
        run,
        'accel generate ./dreamshaper.safetensors --prompt "a red fox" --out fox.png',
        "accel generate ./my-pipeline --prompts prompts.txt --size 512x768 --out pictures",
        "accel generate google/ddpm-cifar10-32 --steps 50 --batch 4 --out pictures",
    )
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="what to draw; an unconditional model takes none")
    source("--prompts", type=Path, metavar="FILE", help="a prompt a line, or JSON Lines")
    add = parser.add_argument
    add("--negative-prompt", metavar="TEXT", help="what to keep out of the picture")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="a .png, .jpg or .webp file, or a folder in which to add 0001.png and so on",
    )
    add("--overwrite", action="store_true", help="replace the file that --out names")
    flags.add_model_flags(parser)


def run(args: Namespace) -> None:
    """Draw pictures with a compiled pipeline."""
    defaults = Request.from_flags(args)
    requests = read_prompts(args.prompts, defaults) if args.prompts else [defaults]
    output = Output(args.out, sum(request.batch or 1 for request in requests), args.overwrite)
    pipe = load_from_flags(args)
    calls = [request.arguments(pipe) for request in requests]
    compile_from_flags(pipe, args)

    import torch

    for request, arguments in zip(requests, calls, strict=True):
        seed = secrets.randbits(32) if request.seed is None else request.seed
        with request.blamed():
            pictures = pipe(**arguments, generator=torch.Generator().manual_seed(seed)).images
        for picture in pictures:
            print(output.save(picture, {**request.settings(), "seed": seed}), flush=True)
