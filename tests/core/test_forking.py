"""A child that is forked while another thread is in a call."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, threading, time
import torch, accel

torch.set_grad_enabled(False)
torch.set_num_threads(2)
model, x = torch.nn.Linear(256, 2048).requires_grad_(False), torch.randn(256, 256)
expected = model(x)
accel.compile(model, "tvm", strict=True)
if sys.argv[1] == "serving":
    model(x)
stop = threading.Event()

def serve():
    while not stop.is_set():
        model(x)

threading.Thread(target=serve).start()
try:
    for _ in range(3):
        time.sleep(0.1)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int((model(x) - expected).norm() > 1e-2 * expected.norm()))
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
"""


@pytest.mark.parametrize("doing", ["serving", "building"])
def test_the_child_gets_the_right_result(doing):
    subprocess.run([sys.executable, "-c", PROGRAM, doing], check=True, timeout=300)
