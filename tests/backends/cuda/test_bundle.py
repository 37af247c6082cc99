"""The offline form of `make gpu-check`."""

import subprocess
import sys

import torch
from torch import nn

from accel.store import Store
from accel.survey import survey
from scripts import gpu_bundle, gpu_bundle_check
from tests.backends.cuda.harness import RTX_3070, halves

ONLY_PYTORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "diffusers", "platformdirs", "xxhash"]))
runpy.run_path("check.py", run_name="__main__")
"""


@torch.no_grad()
def test_a_bundle_needs_only_pytorch_and_checks_its_builds(nvcc, no_gpu, plug_in, tmp_path):
    model, out = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 24)).half().eval(), tmp_path / "out"
    [(job, _)] = survey(model, {"input": halves(5, 96)}, None, Store(tmp_path / "work"))
    [folder] = gpu_bundle.write([job], RTX_3070, out)
    assert gpu_bundle.needs(folder)["on tensor cores"] == 1
    assert (folder / gpu_bundle_check.CALL).stat().st_size < model[0].weight.nbytes

    command = [sys.executable, "-c", ONLY_PYTORCH]
    run = subprocess.run(command, cwd=out, capture_output=True, text=True, check=False)
    assert run.returncode == 1 and run.stderr.startswith("This needs an NVIDIA GPU")

    plug_in()
    [(_, error, seconds)] = gpu_bundle_check.check(folder, repeats=1, compile_too=False)
    assert 0 < error < 2e-3 and seconds > 0
