"""Runs each job in a process of its own, so that none shares memory, threads or caches."""

from __future__ import annotations

import multiprocessing
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from benchmarks.figures import Figure, failure, or_failure
from benchmarks.plan import Job, Plan


def run(job: Job, plan: Plan) -> Iterator[Figure]:
    """Yield the job's figures as it measures them."""
    # The server has imported torch and diffusers, which takes seconds, and has run nothing.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, plan, sender))
    process.start()
    sender.close()
    with receiver, suppress(EOFError):
        while True:
            yield receiver.recv()
    process.join()
    if process.exitcode:
        cause = f"its process ended with status {process.exitcode} (-9 often means out of memory)"
        yield failure(job.label, cause)


def _work(job: Job, plan: Plan, sender: Connection) -> None:
    for figure in or_failure(job.label, _figures(job, plan)):
        sender.send(figure)


def _figures(job: Job, plan: Plan) -> Iterator[Figure]:
    import torch

    with torch.no_grad():
        yield from pkgutil.resolve_name(f"benchmarks.sections.{job.function}")(plan, *job.arguments)
