"""`accel bench`."""

from __future__ import annotations

import itertools
import os
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import accel
from accel.cli import flags, values
from accel.cli.examples import example
from accel.cli.loading import load_from_flags
from accel.cli.prompts import requests_from_flags
from accel.cli.request import Request
from accel.errors import AccelError
from accel.tools.files import require_writable

_SWEEPS = {
    "batch": values.positive_int,
    "size": values.size,
    "steps": values.positive_int,
    "guidance": values.number,
    "beams": values.positive_int,
    "new-tokens": values.positive_int,
    "truncate": values.positive_int,
}


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "bench",
        run,
        "accel bench google/ddpm-cifar10-32 --steps 10 --backend tvm --backend inductor",
        "accel bench ./my-pipeline --steps 4 --sweep size=512x512,512x768 --json results.json",
        "accel bench openai-community/gpt2 --prompts prompts.txt --beams 2 --csv results.csv",
        "accel bench microsoft/resnet-50 --backend tvm --backend tvm:precision=fp32 --chart a.png",
    )
    add = parser.add_argument
    add(
        "--backend",
        type=_contender,
        action="append",
        metavar="NAME[:KEY=VALUE,...]",
        help="one to compare with eager, with its own precision or options; may be repeated "
        "(default: all that are installed)",
    )
    add("--ablation", action="store_true", help="turn on one optimisation after another")
    add(
        "--sweep",
        type=_sweep,
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help=f"try each value of {', '.join(_SWEEPS)}; may be repeated",
    )
    flags.add_prompt_flags(parser)

    add = parser.add_argument_group("measuring").add_argument
    count: dict[str, Any] = {"type": values.positive_int, "metavar": "N"}
    add("--repeats", **count, default=5, help="turns for each backend (default: 5)")
    add("--warmup", **count, default=1, help="calls before the timed ones (default: 1)")
    add("--flush-cache", action="store_true", help="empty the caches before each timed call")
    add(
        "--timeout",
        type=values.positive_int,
        default=3600,
        metavar="S",
        help="give up on a build or a call after this long (default: 3600)",
    )

    add = parser.add_argument_group("results, besides the table").add_argument
    add("--json", type=Path, metavar="FILE", help="every run, with the hardware and versions")
    add("--csv", type=Path, metavar="FILE", help="the table's figures")
    add("--chart", type=Path, metavar="FILE", help="a .png, .svg or .pdf file")
    flags.add_overwrite(add)
    flags.add_model_flags(parser, one_backend=False)


def run(args: Namespace) -> None:
    """Compare backends and settings with eager PyTorch on a model."""
    requests = [
        replace(request, **{name: value for part in point for name, value in part.items()})
        for request in requests_from_flags(args)
        for point in itertools.product(*args.sweep)
    ]
    files = _files(args)
    model = load_from_flags(args)

    from accel.model.components import is_language_model

    if is_language_model(model):  # `generate` takes no seed, so no label may claim a row's own.
        requests = [replace(request, seed=args.seed) for request in requests]
    results = accel.benchmark(
        model,
        args.backend,
        example=[example(model, request) for request in requests],
        labels=_labels(requests),
        ablation=args.ablation,
        repeats=args.repeats,
        warmup=args.warmup,
        flush_cache=args.flush_cache,
        timeout=args.timeout,
        seed=args.seed or 0,
        target=args.target,
        precision=args.precision,
        components=args.components,
        options=dict(args.option),
        strict=args.strict,
        work_dir=args.work_dir,
    )
    # No closed pipe or full disk may cost the results that can still be written.
    with ExitStack() as afterwards:
        for format, file in reversed(files.items()):
            afterwards.callback(results.save, file, format, overwrite=args.overwrite)
        print(results, flush=True)
    if failed := [row for row in results.rows if row.status in ("failed", "out of memory")]:
        names = ", ".join(dict.fromkeys(row.contender for row in failed))
        raise AccelError(f"{names} could not be measured. The causes are under the table.")


def _contender(text: str) -> dict[str, Any]:
    backend, _, settings = text.partition(":")
    options = dict(map(values.option, settings.split(","))) if settings else {}
    own = {"precision": options.pop("precision")} if "precision" in options else {}
    return {"backend": backend, **own, "options": options}


def _sweep(text: str) -> list[dict[str, Any]]:
    flag, _, listed = text.replace("_", "-").partition("=")
    if flag not in _SWEEPS or not listed:
        raise ArgumentTypeError(
            f"expected one of {', '.join(_SWEEPS)} and its values, as in batch=1,4, not {text!r}"
        )
    parsed: list[Any] = list(map(_SWEEPS[flag], listed.split(",")))
    if flag == "size":
        return [{"width": width, "height": height} for width, height in parsed]
    return [{flag.replace("-", "_"): value} for value in parsed]


def _labels(requests: list[Request]) -> list[str]:
    from accel.tools.benchmarking.cases import distinguish

    described = [request.settings() for request in requests]
    for request, settings in zip(requests, described, strict=True):
        if request.width and request.height:
            settings["size"] = f"{settings.pop('width')}x{settings.pop('height')}"
        if request.seed is not None:
            settings["seed"] = request.seed
    # A lone case has nothing to differ from, so it is named by all that it has.
    return distinguish([*described, {}] if len(requests) == 1 else described)[: len(requests)]


def _files(args: Namespace) -> dict[str, Path]:
    """Map formats to files, and prove before the work that they can be written."""
    from accel.tools.benchmarking import chart
    from accel.tools.benchmarking.results import is_saved_results

    files = {format: file for format in ("json", "csv") if (file := getattr(args, format))}
    if args.chart:
        if (format := args.chart.suffix[1:].lower()) not in chart.FORMATS:
            raise AccelError(f"Cannot draw {args.chart}. End --chart in .png, .svg or .pdf.")
        chart.require_matplotlib()
        files[format] = args.chart
    named = [
        os.path.realpath(file.expanduser()) for file in (*files.values(), args.prompts) if file
    ]
    for file in files.values():
        if named.count(os.path.realpath(file.expanduser())) > 1:
            raise AccelError(f"{file} is named twice. Give each result a file of its own.")
        require_writable(file, is_saved_results, args.overwrite)
    return files
