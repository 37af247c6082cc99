"""The flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from accel.cli import values

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_group(
    commands: Commands, name: str, summary: str | None, *examples: str
) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog="\n  ".join(["examples:", *examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None], *examples: str
) -> argparse.ArgumentParser:
    """Add a command whose help is the docstring of `run`, followed by its examples."""
    parser = add_group(commands, name, run.__doc__, *examples)
    parser.set_defaults(run=run)
    return parser


def add_work_dir(add: Callable[..., object]) -> None:
    add(
        "--work-dir",
        type=Path,
        metavar="DIR",
        help="where builds are kept (default: $ACCEL_WORK_DIR, else your cache folder)",
    )


def add_overwrite(add: Callable[..., object]) -> None:
    add("--overwrite", action="store_true", help="replace a file even if accel did not write it")


def work_dir(args: argparse.Namespace) -> Path:
    from accel.store import default_work_dir

    return args.work_dir or default_work_dir()


def add_model_flags(
    parser: argparse.ArgumentParser, compiles: bool = True, one_backend: bool = True
) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or a single checkpoint file")
    add(
        "--config",
        metavar="MODEL",
        help="for a checkpoint file: a hub name or folder with its pipeline's configuration "
        "(default: inferred from the file, and downloaded)",
    )
    add("--device", default="cpu", help="such as cpu or cuda (default: cpu)")
    add("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32")
    add("--variant", metavar="NAME", help="which of a model's files to load, such as fp16")
    add("--lora", metavar="LORA", help="a hub name, a folder or a file with a pipeline's LoRA")

    add = parser.add_argument_group("compiling").add_argument
    add(
        "--components",
        type=values.names,
        metavar="A,B",
        help="such as unet,vae.decoder (default: all)",
    )
    if compiles and one_backend:
        add("--backend", default="auto", help="one that `accel doctor` lists (default: auto)")
    if compiles:
        _add_backend_flags(add)
    add_work_dir(add)

    add = parser.add_argument_group("the call (defaults are the model's)").add_argument
    add("--size", type=values.size, metavar="WxH", help="in pixels, each a multiple of 8")
    add("--batch", type=values.positive_int, metavar="N", help="pictures or texts made at once")
    add("--frames", type=values.positive_int, metavar="N", help="a clip's length")
    add("--duration", type=values.positive_number, metavar="SECONDS", help="a sound's length")
    add("--steps", type=values.positive_int, metavar="N", help="denoising steps")
    add("--guidance", type=values.number, metavar="SCALE", help="classifier-free guidance")
    add("--seed", type=values.seed, metavar="N", help="generate's default is a random one")
    add("--image", metavar="FILE", help="a picture to start from (img2img)")
    add("--mask", metavar="FILE", help="white where --image is to be repainted")
    add("--strength", type=values.number, metavar="S", help="how far to leave --image, 0 to 1")

    add = parser.add_argument_group("a language model's call").add_argument
    add("--beams", type=values.positive_int, metavar="N", help="the width of a beam search")
    add("--new-tokens", type=values.positive_int, metavar="N", help="how many to add (default: 64)")
    add("--truncate", type=values.positive_int, metavar="N", help="keep a prompt's first N tokens")
    add("--chat", action="store_true", default=None, help="put the prompt in the chat template")


def add_prompt_flags(parser: argparse.ArgumentParser, files: bool = True) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="what to draw, or the text to continue")
    if files:
        source("--prompts", type=Path, metavar="FILE", help="a prompt a line, or JSON Lines")
    parser.add_argument("--negative-prompt", metavar="TEXT", help="what to keep out of a picture")


def _add_backend_flags(add: Callable[..., object]) -> None:
    add("--target", help="such as 'llvm -mcpu=cascadelake' (default: the device)")
    add("--precision", default="auto", help="auto (the default), fp32, mixed, or the lossy int8")
    add(
        "--option",
        type=values.option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of the backend's own settings; may be repeated",
    )
    add("--strict", action="store_true", help="fail instead of running a component eagerly")
