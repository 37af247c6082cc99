"""A model that builds in a second, and a program that runs it: `small.py BACKEND FOLDER [die]`."""

import json
import os
import signal
import sys

import torch
from torch import nn

import accel


def make():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48)).eval()


@torch.no_grad()
def run(model, rows=40):
    return model(torch.linspace(-1, 1, rows * 48).view(rows, 48))


def die_before_a_build_is_renamed(event, arguments):
    if event == "os.rename" and os.path.basename(os.path.dirname(arguments[0])) == "builds":
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    backend, folder, *die = sys.argv[1:]
    if die:
        sys.addaudithook(die_before_a_build_is_renamed)
    model = accel.compile(make(), backend, precision="fp32", work_dir=folder, strict=True)
    torch.testing.assert_close(run(model), run(make()), atol=1e-3, rtol=0)
    record = accel.report(model)["model"]
    print(json.dumps([record.builds, record.cache_hits, record.compiled_calls]))
