import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from accel_backends.tvm.tuning.child import ChildError, Children, LostError

import accel
from tests.backends.tuning import jobs


def test_a_hung_process_is_replaced():
    with contextlib.closing(Children("time")) as children, children.borrow() as child:
        with pytest.raises(LostError, match="no answer"):
            child.call(sum, range(10**15), timeout=0.05)  # It never lets go of the GIL.
        assert child.call(time.gmtime, 0, timeout=60)[0] == 1970


def test_an_error_keeps_the_process_and_a_crash_replaces_it():
    with contextlib.closing(Children("os")) as children, children.borrow() as child:
        first = child.call(os.getpid, timeout=60)
        with pytest.raises(ChildError, match="TypeError"):
            child.call(os.getpid, 1, timeout=60)
        assert child.call(os.getpid, timeout=60) == first
        with pytest.raises(LostError, match="status 3"):
            child.call(os._exit, 3, timeout=60)
        assert child.call(os.getpid, timeout=60) != first


def test_a_process_that_cannot_start_ends_the_job():
    with (
        contextlib.closing(Children("a_missing_module")) as children,
        pytest.raises(accel.AccelError, match="a_missing_module"),
        children.borrow(),
    ):
        pass


def test_a_busy_process_misses_ctrl_c_and_ends_with_its_parent():
    script = """
import os, time
from accel_backends.tvm.tuning.child import Children
with Children("os", {"GREETING": "hello"}).borrow() as child:
    child.send(time.sleep, (600,))
    print(flush=True)
    time.sleep(600)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            (child,) = psutil.Process(parent.pid).children()
            assert child.environ()["GREETING"] == "hello"
            assert os.getpgid(child.pid) != os.getpgid(parent.pid)
        finally:
            parent.send_signal(signal.SIGKILL)
    jobs.wait_until(lambda: jobs.has_ended(child), 60)
