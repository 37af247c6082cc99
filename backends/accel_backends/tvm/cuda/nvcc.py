"""Where NVIDIA's compiler is. Importing this does not import TVM."""

import os
import shutil
from pathlib import Path


def find_nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
