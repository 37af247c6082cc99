"""These run with any torch."""

import os
import subprocess
import sys

import pytest
import torch

import accel

PROGRAM = """
import sys, torch, accel

print(accel.backends()["ipex"].reason)
try:
    accel.compile(torch.nn.Linear(2, 2), "ipex")
except accel.AccelError as error:
    print(error)
print("intel_extension_for_pytorch" in sys.modules)
"""


def test_an_ipex_for_another_torch_is_never_imported(tmp_path):
    record = tmp_path / "intel_extension_for_pytorch-2.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: intel_extension_for_pytorch\nVersion: 2.1.0\n")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=os.environ | {"PYTHONPATH": paths}, text=True
    )
    reason, error, is_imported = output.splitlines()
    assert reason.startswith("IPEX 2.1.0 needs torch 2.1, not 2.")
    assert 'pip install ".[ipex]"' in reason
    assert reason in error
    assert is_imported == "False"


@pytest.mark.skipif(accel.backends()["ipex"].available, reason="IPEX is installed")
def test_without_ipex_the_error_says_how_to_get_it():
    with pytest.raises(accel.AccelError, match=r"torch 2\.8.*\[ipex\]"):
        accel.compile(torch.nn.Linear(2, 2), "ipex")
