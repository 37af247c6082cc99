"""Tuning for a GPU, as far as it goes without one."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cuda.codegen import find_nvcc
from accel_backends.tvm.tuning import records
from accel_backends.tvm.tuning.history import History
from accel_backends.tvm.tuning.template_search import TemplateSearch

import accel
from accel.protocol import Settings, Workload
from tests.backends.tuning import jobs
from tests.backends.tvm.harness import BuildContext, capture
from tests.backends.tvm.models import Block, picture

TARGET = "nvidia/geforce-rtx-3070"
needs_nvcc = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")

# A driver that only prints what it is given.
DRIVER = """
#include <stdio.h>
int cuModuleLoadData(void **module, const unsigned *image) { printf("%x\\n", *image); return 0; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) {
    *kernel = kernel;
    return puts(name) < 0;
}
int cuLaunchKernel(void *kernel, int blocks, int y, int z, int threads, int ty, int tz, int shared,
                   void *stream, void **arguments, void **extra) {
    printf("%d %d\\n", blocks, threads);
    for (int i = 0; i < TENSORS; i++) printf("%d ", **(short **)arguments[i]);
    for (int i = TENSORS; i < COUNT; i++) printf("%d ", *(int *)arguments[i]);
    return 0;
}
"""
LAUNCH = """
import json, sys, numpy, tvm
from tvm import rpc
trial, session = json.loads(sys.argv[1]), rpc.LocalSession()
session.upload(trial["library"], "trial.so")
(call,) = trial["calls"]
def value(arg):
    if not isinstance(arg, dict):
        return arg
    return tvm.runtime.tensor(numpy.full(1, 100 + arg["tensor"], "int16"), session.cpu())
session.load_module("trial.so")[call["symbol"]](*map(value, call["args"]))
"""


def compiler(tuning_dir=None, target=TARGET):
    return TvmBackend().compiler(Settings(target, torch.device("cpu"), "auto", {}, tuning_dir))


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return BuildContext(capture(Block(32), [picture()])[0], tmp_path_factory.mktemp("store"))


def candidate(context, operator):
    site = next(site for site in compiler().sites(context) if site.task.operator == operator)
    history = History(Counter([site]))
    default = site.launch().symbol
    proposed = TemplateSearch([history]).propose(history, 2)
    return site, next(choice for choice in proposed if site.launch(choice).symbol != default)


@needs_nvcc
@pytest.mark.parametrize("operator", ["layer", "attention"])
def test_a_candidate_builds_into_a_library_that_tvm_launches(context, operator, tmp_path):
    site, choice = candidate(context, operator)
    trial = compiler().platform([Workload("block", context, 1)]).trial(site, choice, tmp_path)
    (call,) = trial["calls"]
    blocks, threads, *args = call["args"]
    sizes = f"-DTENSORS={len(trial['tensors'])}", f"-DCOUNT={len(args)}"
    command = ["cc", "-shared", "-fPIC", *sizes, "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    printed = subprocess.check_output(
        [sys.executable, "-c", LAUNCH, json.dumps(trial)],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        text=True,
    )
    values = (100 + arg["tensor"] if isinstance(arg, dict) else arg for arg in args)
    fat_binary = "ba55ed50"
    assert printed.split() == [fat_binary, call["symbol"], *map(str, (blocks, threads, *values))]


def test_a_record_is_used_only_for_its_gpu(context, tmp_path):
    site, choice = candidate(context, "layer")
    log = records.Log(tmp_path, compiler().platform([]).name)
    log.append(records.VERDICTS, records.Record(site.task, choice, 1.0, 2.0, use=True))
    symbol = site.launch(choice).symbol
    assert symbol in compiler(tmp_path).plan(context)[1].launches
    assert symbol not in compiler(tmp_path, "cuda -arch=sm_90").plan(context)[1].launches
    assert compiler(tmp_path).key != compiler().key


@pytest.mark.parametrize(
    ("target", "model", "refused"),
    [
        (TARGET, "sm_86", False),
        (TARGET, "sm_90", True),
        ("cuda", "sm_90", False),
        ("cuda", "", True),
    ],
)
def test_a_worker_must_have_the_targets_gpu(context, target, model, refused):
    machine = {"address": "127.0.0.1:9090", "model": model, "threads": 1}
    assert (compiler(target=target).platform([]).refusal(machine) is not None) == refused


def test_without_the_gpu_a_job_asks_for_a_tracker(tmp_path):
    if compiler().missing_hardware is None:
        pytest.skip("this machine has the GPU")
    with pytest.raises(accel.AccelError, match=r"NVIDIA GPU.*`tracker`"):
        jobs.tune(tmp_path, target=TARGET)
