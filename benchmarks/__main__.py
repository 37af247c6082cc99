"""Time accel beside OpenVINO, Inductor and eager PyTorch on SD 1.5, transformers and SmolLM2.

sections:
  compare   time, error and peak memory of each contender on each workload
  startup   what a first picture adds: empty store, warm store, and a second size
  sample    each contender on other models, at seeded sizes and batches
  threads   accel on one thread and on all
  growth    a decode's time and memory at once, twice and three times the side
  guards    the share of a picture spent on noticing changes
  overhead  what accel adds to a tiny module's call, and to a language model's token
  lora      loading and switching a LoRA, and a step with one against a step without
  quality   error on trained weights beside eager bf16's, with the pictures saved
  gguf      Flux from a Q4_0 file beside diffusers, with 3 blocks and with all 57
  language  SmolLM2-135M on each backend and at 8 and 4 bits, beside eager and any llama-bench
  by-hand   inductor beside torch.compile or, in IPEX's environment, ipex beside ipex.optimize
  gpu       on a GPU, if there is one: time and error beside eager fp16 and torch.compile

examples:
  python -m benchmarks
  python -m benchmarks --sections compare --contenders accel openvino --workloads unet --repeats 3
  python -m benchmarks --sections compare --workloads flux sd3 wan t5 vit --repeats 5
  python -m benchmarks --sections sample --contenders accel openvino --seed 1
  python -m benchmarks --sections startup guards lora quality
  python -m benchmarks --sections language --repeats 3
"""

from __future__ import annotations

import argparse
import gc
import pkgutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from accel.cli.values import positive_int, size
from accel.errors import AccelError
from accel.tools.validation.sizes import require_pictures
from benchmarks.plan import CONTENDERS, SECTIONS, WORKLOADS, Plan
from benchmarks.summary import FAILURES, Figure, Summary, or_failure

_MOST_STEPS = 999
# Each takes minutes, and all are drawn before the first.
_MOST_CASES = 10_000


def parse(argv: list[str] | None) -> Plan:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=[*SECTIONS], help="default: all")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    add("--backend", default="tvm", help="accel's backend (default: tvm)")
    add("--target", help="accel's, for SD and the sample; ONEDNN_MAX_CPU_ISA holds the peers")
    add("--seed", type=int, default=0, help="of the sample (default: 0)")
    add("--cases", type=positive_int, help="in the sample (default: 12, or 1 with --tiny)")
    add("--language-backends", nargs="+", metavar="NAME", help="default: all that are installed")
    add("--tiny", action="store_true", help="use toy models, to try the benchmark itself")
    add("--size", type=size, metavar="WxH", help="default: 512x512, or 32x32 with --tiny")
    add("--steps", type=positive_int, default=4, help="of the compared picture (default: 4)")
    add("--repeats", type=positive_int, default=1, help="turns for each contender (default: 1)")
    add("--work-dir", type=Path, default=Path("work_dirs/benchmarks"), help="default: %(default)s")
    add("--out", type=Path, help="folder for the results (default: a new one in the work folder)")
    add("--overwrite", action="store_true", help="replace the files that are in --out already")
    args = parser.parse_args(argv)
    args.size = args.size or ((32, 32) if args.tiny else (512, 512))
    args.cases = args.cases or (1 if args.tiny else 12)
    args.out = args.out or args.work_dir / time.strftime("%Y-%m-%d-%H%M%S")
    if args.steps > _MOST_STEPS:
        parser.error(f"SD 1.5's DDIM takes at most {_MOST_STEPS} steps. Lower --steps.")
    if args.cases > _MOST_CASES:
        parser.error(f"the sample takes at most {_MOST_CASES} cases. Lower --cases.")
    try:
        require_pictures(1, *args.size)
    except AccelError as error:
        parser.error(str(error))
    return Plan(**vars(args))


def main(argv: list[str] | None = None) -> int:
    plan = parse(argv)
    try:
        summary = Summary(plan)
    except AccelError as error:
        sys.exit(f"Cannot save the results. {error}")
    for section in (name for name in SECTIONS if name in plan.sections):
        start = time.perf_counter()
        for figure in or_failure(section, _measure(section, plan)):
            print(figure.table, figure.row, figure.column, figure.text, sep=" | ", file=sys.stderr)
            summary.figures.append(figure)
            summary.save()
        print(f"Finished {section} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(summary.markdown())
    print(f"Saved in {plan.out}", file=sys.stderr)
    return int(any(figure.table == FAILURES for figure in summary.figures))


@torch.no_grad()
def _measure(section: str, plan: Plan) -> Iterator[Figure]:
    """A section is imported only now, since IPEX's environment lacks what some of them need."""
    gc.collect()  # Free the last section's models.
    yield from pkgutil.resolve_name(f"benchmarks.sections.{SECTIONS[section]}")(plan)


if __name__ == "__main__":
    sys.exit(main())
