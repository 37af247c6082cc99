"""`accel tune`."""

from __future__ import annotations

from argparse import Namespace

import accel
from accel.cli import flags, values
from accel.cli.examples import example_from_flags
from accel.cli.loading import is_export, load_from_flags
from accel.errors import AccelError

_LIMITS = {
    "trials": "the most measurements in all",
    "trials_per_task": "the most for one operator and shape",
    "trials_per_round": "how many a task gets at a time",
}


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "tune",
        run,
        "accel tune google/ddpm-cifar10-32 --seconds 600",
        "accel tune ./exported --target nvidia/geforce-rtx-3070 --trials 20000 --work-dir tuned",
    )
    flags.add_model_flags(parser)
    add = parser.add_argument_group("the search (defaults are those of accel.tune)").add_argument
    for name, meaning in _LIMITS.items():
        add(f"--{name.replace('_', '-')}", type=values.positive_int, metavar="N", help=meaning)
    add("--seconds", type=values.number, metavar="S", help="a time limit")
    add("--tracker", metavar="ADDRESS", help="measure on the workers behind a TVM RPC tracker")


def run(args: Namespace) -> None:
    """Search for faster kernels for a model or a Relax export. Run it again to resume."""
    if args.backend not in ("auto", "tvm"):
        raise AccelError(f"Only the tvm backend can be tuned, not {args.backend}. Drop --backend.")
    model = None if is_export(args) else load_from_flags(args)
    example = None if model is None else example_from_flags(model, args)
    summary = accel.tune(
        args.model if model is None else model,
        args.target,
        example=example,
        work_dir=args.work_dir,
        seconds=args.seconds,
        tracker=args.tracker,
        precision=args.precision,
        components=args.components,
        options=dict(args.option),
        **{name: limit for name in _LIMITS if (limit := getattr(args, name))},
    )
    print(summary)
