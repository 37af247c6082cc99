"""`accel profile`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import accel
from accel.cli import flags, values
from accel.cli.examples import example_from_flags
from accel.cli.loading import compile_from_flags, load_from_flags
from accel.errors import AccelError
from accel.tools.files import require_writable


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "profile",
        run,
        "accel profile google/ddpm-cifar10-32 --steps 4 --trace ddpm.json",
        "accel profile HuggingFaceTB/SmolLM2-135M-Instruct --new-tokens 16 --by module",
        "accel profile microsoft/resnet-50 --no-compile",
    )
    add = parser.add_argument
    add("--trace", type=Path, metavar="FILE", help="write a Chrome trace, which Perfetto opens")
    flags.add_overwrite(add)
    add("--no-compile", action="store_true", help="profile the model as PyTorch runs it")
    add(
        "--by",
        choices=["operator", "module", "shape"],
        default="operator",
        help="what has a line of its own (default: operator)",
    )
    add(
        "--top",
        type=values.positive_int,
        default=12,
        metavar="N",
        help="lines for each component (default: 12)",
    )
    add("--runs", type=values.positive_int, metavar="N", help="default: as many as fit in 5 s")
    flags.add_prompt_flags(parser, files=False)
    flags.add_model_flags(parser)


def run(args: Namespace) -> None:
    """Show where the time of one call goes, by component and operator."""
    if args.no_compile and args.backend != "auto":
        raise AccelError("A backend compiles the model. Drop --backend or --no-compile.")
    if args.trace:
        from accel.tools.profiling import trace

        require_writable(args.trace, trace.is_ours, args.overwrite)
    model = load_from_flags(args)
    example = example_from_flags(model, args)
    if not args.no_compile:
        compile_from_flags(model, args)
    profile = accel.profile(model, example=example, runs=args.runs)
    try:
        print(profile.summary(), profile.table(args.by, args.top), sep="\n\n", flush=True)
    finally:  # A closed pipe must not cost the trace.
        if args.trace:
            file = profile.save_trace(args.trace, overwrite=args.overwrite)
            print(f"\nWrote {file}. Open it at https://ui.perfetto.dev.")
