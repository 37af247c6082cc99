"""Tuning for a GPU, as far as it goes without one."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import tvm
from accel_backends.tvm import TvmBackend, records
from accel_backends.tvm.cuda import nvrtc
from accel_backends.tvm.tir import native
from accel_backends.tvm.tir.builder import loop, when
from accel_backends.tvm.tuning import timers
from accel_backends.tvm.tuning.cuda import timer
from accel_backends.tvm.tuning.cuda.platform import CudaPlatform
from accel_backends.tvm.tuning.history import History
from accel_backends.tvm.tuning.template_search import TemplateSearch
from tvm import tirx
from tvm.script.ir_builder import tirx as ir
from tvm.support import cc

import accel
from accel.protocol import Settings, Workload
from tests.backends.tuning import jobs
from tests.backends.tvm.harness import BuildContext, capture
from tests.backends.tvm.models import Block, picture

TARGET = "nvidia/geforce-rtx-3070"
needs_nvrtc = pytest.mark.skipif(not nvrtc.version(), reason="building for a GPU needs NVRTC")

LAUNCH = """
import json, sys, numpy, pytest, tvm
from tvm import rpc
trial, session = json.loads(sys.argv[1]), rpc.LocalSession()
session.upload(trial["library"], "trial.so")
(call,) = trial["calls"]
def value(arg):
    if not isinstance(arg, dict):
        return arg
    return tvm.runtime.tensor(numpy.full(1, 100 + arg["tensor"], "int16"), session.cpu())
timed = session.load_module("trial.so")["timed_" + call["symbol"]]
blocks, *args = map(value, call["args"])
assert 0 < timed(blocks, *args) < 10
with pytest.raises(RuntimeError, match="REFUSED"):
    timed(0, *args)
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


def write_driver(folder, tensors, count, image_bytes):
    """A driver that only prints what it is given. It refuses a launch of no blocks."""

    def show(*values):
        for value in values:
            native.call("printf", "%ld ", tirx.Cast("int64", value))

    def function(name, count):
        return library.function(name, {f"arg{i}": "int64" for i in range(count)})

    library = native.Library()
    with function("cuModuleLoadData", 2) as (_, image), loop(image_bytes) as at:
        show(native.memory_at(image, image_bytes, "uint8")[at])
    with function("cuModuleGetFunction", 3) as (_, _, name):
        native.call("puts", name)
    with function("cuLaunchKernel", 11) as (_, *shape, _, parameters, _):
        with when(tirx.EQ(tirx.Cast("int32", shape[0]), 0)):
            timers.fail()
        show(*(tirx.Cast("int32", size) for size in shape))
        for i in range(count):
            at = native.memory_at(parameters, count)[i]
            if i < tensors:
                show(native.memory_at(native.memory_at(at, 1)[0], 1, "int16")[0])
            else:
                show(native.memory_at(at, 1, "int32")[0])
    with function("cuGetErrorName", 2) as (_, text):
        name = native.memory_at(tvm.ir.StringImm("REFUSED"), 1, "uint8")
        ir.buffer_store(native.memory_at(text, 1), native.address_of(name), [0])
    for name in ("cuFuncSetAttribute", "cuStreamSynchronize", "cuModuleUnload"):
        with function(name, 1):
            pass
    code = library.write(folder / "driver.o")
    cc.create_shared(str(folder / timer.DRIVER), [str(code)], cc="cc")


@needs_nvrtc
@pytest.mark.parametrize("operator", ["layer", "attention"])
def test_a_candidate_builds_into_a_library_that_tvm_launches(context, operator, tmp_path):
    site, choice = candidate(context, operator)
    platform = CudaPlatform(compiler(), [Workload("block", context, 1)])
    trial, image = platform.trial(site, choice, tmp_path), platform.image(site.launch(choice))
    (call,) = trial["calls"]
    blocks, threads, *args = call["args"]
    write_driver(tmp_path, len(trial["tensors"]), len(args), len(image))
    printed = subprocess.check_output(
        [sys.executable, "-c", LAUNCH, json.dumps(trial)],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        text=True,
    )
    values = (100 + arg["tensor"] if isinstance(arg, dict) else arg for arg in args)
    shared = site.launch(choice).shared_bytes
    load, launch = [*image, call["symbol"]], [blocks, 1, 1, threads, 1, 1, shared, *values]
    assert printed.split() == list(map(str, load + launch * (1 + timer.LAUNCHES) + load))


def test_a_record_is_used_only_for_its_gpu(context, tmp_path):
    site, choice = candidate(context, "layer")
    log = records.Log(tmp_path, compiler().hardware.records_name)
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
def test_a_worker_must_have_the_targets_gpu(target, model, refused):
    assert (
        compiler(target=target).hardware.refusal("127.0.0.1:9090", model) is not None
    ) == refused


def test_without_the_gpu_a_job_asks_for_a_tracker(tmp_path):
    if compiler().missing_hardware is None:
        pytest.skip("this machine has the GPU")
    with pytest.raises(accel.AccelError, match=r"NVIDIA GPU.*`tracker`"):
        jobs.tune(tmp_path, target=TARGET)
