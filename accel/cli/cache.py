"""`accel cache list` and `accel cache prune`."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from accel.cli import flags, values

if TYPE_CHECKING:
    from accel.store import Entry

_LIST_EXAMPLE = "accel cache list"
_PRUNE_EXAMPLE = "accel cache prune --max-size 2G"


def register(commands: flags.Commands) -> None:
    parser = flags.add_group(
        commands, "cache", "List or remove stored builds.", _LIST_EXAMPLE, _PRUNE_EXAMPLE
    )
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    flags.add_work_dir(flags.add_command(actions, "list", run_list, _LIST_EXAMPLE).add_argument)
    add = flags.add_command(actions, "prune", run_prune, _PRUNE_EXAMPLE).add_argument
    add(
        "--max-size",
        type=values.byte_count,
        required=True,
        metavar="SIZE",
        help="how much to keep, such as 500M or 2G; 0 removes every build",
    )
    flags.add_work_dir(add)


def run_list(args: Namespace) -> None:
    """Show what the work folder holds, most recently used first."""
    from accel.store import Store

    work_dir = flags.work_dir(args)
    entries = sorted(Store(work_dir).entries(), key=lambda entry: -entry.last_used)
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{used}  {_size(entry.size):>10}  {entry.kind:10}  {entry.description}".rstrip())
    print(f"{_total(entries)} in {work_dir}")


def run_prune(args: Namespace) -> None:
    """Remove packed weights, then the oldest builds, until the rest fit. Tuning records stay."""
    from accel.store import Store

    work_dir = flags.work_dir(args)
    store = Store(work_dir)
    removed = store.prune(args.max_size)
    print(f"Removed {_total(removed)}; kept {_total(store.entries())} in {work_dir}")


def _total(entries: Sequence[Entry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun} ({_size(sum(entry.size for entry in entries))})"


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
