import contextlib
import os
import time

import pytest
from accel_backends.tvm.tuning.child import ChildError, Children, LostError

import accel


def test_a_hung_process_is_replaced():
    with contextlib.closing(Children("time")) as children, children.borrow() as child:
        with pytest.raises(LostError, match="no answer"):
            child.call(time.sleep, 600, timeout=0.05)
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
