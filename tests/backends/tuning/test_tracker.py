"""TVM's own tracker and servers, started here on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from accel_backends.tvm.cpu.hardware import Processor
from accel_backends.tvm.cpu.isa import INSTRUCTION_SETS
from accel_backends.tvm.tuning import machines
from accel_backends.tvm.tuning.tracker import Tracker

import accel
from tests.backends.tuning import jobs

HOST, KEY = "127.0.0.1", "rack"


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def listening(process):
    family = psutil.Process(process.pid).children(recursive=True)
    connections = (each for child in family for each in child.net_connections())
    return next((each.laddr.port for each in connections if each.status == "LISTEN"), None)


@pytest.fixture
def start(tmp_path):
    """Start one of TVM's RPC programs as the documentation does."""
    with contextlib.ExitStack() as stack:

        def start(program, *arguments):
            process = subprocess.Popen(
                [sys.executable, "-m", f"tvm.exec.{program}", "--host", HOST, *arguments],
                env=os.environ | {"TVM_NUM_THREADS": "1", "TMPDIR": str(tmp_path)},
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(kill, process)
            return process

        yield start


def test_a_job_outlives_one_of_two_workers_and_names_the_loss_of_both(untuned, start, monkeypatch):
    ports = "--port", "29190", "--port-end", "29999"
    process = start("rpc_tracker", *ports)
    jobs.wait_until(lambda: listening(process))
    address = f"{HOST}:{listening(process)}"
    with pytest.raises(accel.AccelError, match="has no workers"):
        jobs.tune(untuned, tracker=address)
    doomed, survivor = (
        start("rpc_server", *ports, "--tracker", address, "--key", KEY) for _ in range(2)
    )
    tracker = Tracker(HOST, listening(process), KEY)
    jobs.wait_until(lambda: tracker.workers() == 2)
    workers = [f"{HOST}:{listening(server)}" for server in (doomed, survivor)]
    assert Tracker.open(address) == tracker
    with pytest.raises(accel.AccelError, match=f"have the keys {KEY}"):
        jobs.tune(untuned, tracker=f"{address}/other")

    def measured_by():
        return [trial["machine"]["address"] for trial in jobs.lines(untuned)]

    def in_session(server):
        return len(psutil.Process(server.pid).children(recursive=True)) > 1

    with ThreadPoolExecutor() as pool:
        job = pool.submit(jobs.tune, untuned, tracker=f"{address}/{KEY}", trials=200)
        try:
            jobs.wait_until(lambda: job.done() or set(measured_by()) == set(workers))
            jobs.wait_until(lambda: job.done() or in_session(doomed))
            kill(doomed)
            count = len(measured_by())
            jobs.wait_until(lambda: job.done() or len(measured_by()) >= count + 4)
        finally:
            monkeypatch.setattr(machines, "PATIENCE_SECONDS", 0)
            kill(doomed)
            kill(survivor)
        with pytest.raises(accel.AccelError, match=r"Cannot reach a worker.*resume"):
            job.result()
    assert len(measured_by()) >= count + 4
    assert measured_by()[-3:] == [workers[1]] * 3
    assert not any(trial["error"] for trial in jobs.lines(untuned))
    assert jobs.tune(untuned, trials=1).earlier_trials == len(measured_by())


@pytest.mark.parametrize("text", ["", HOST, f"{HOST}:0", f"{HOST}:99999", f"rpc://{HOST}:1", 9190])
def test_the_form_is_checked(text):
    with pytest.raises(accel.AccelError, match="HOST:PORT/KEY"):
        Tracker.open(text)


def test_a_missing_tracker_is_named():
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        with pytest.raises(accel.AccelError, match="No RPC tracker answers"):
            Tracker.open(f"{HOST}:{unused.getsockname()[1]}/{KEY}")


@pytest.mark.parametrize(
    ("processor", "worker", "refused"),
    [
        (Processor(INSTRUCTION_SETS[-1], "znver3", named=False), "znver3", False),
        (Processor(INSTRUCTION_SETS[-1], "znver3", named=False), "znver4", True),
        (Processor(INSTRUCTION_SETS[-1], "x86-64-v3", named=True), "znver4", False),
        (Processor(INSTRUCTION_SETS[0], "cascadelake", named=True), "znver3", True),
        (Processor(INSTRUCTION_SETS[-1], "haswell", named=True), "neoverse-n1", True),
    ],
)
def test_a_worker_must_suit_the_target(processor, worker, refused):
    refusal = processor.refusal(f"{HOST}:9090", worker)
    assert (refusal is not None) == refused
