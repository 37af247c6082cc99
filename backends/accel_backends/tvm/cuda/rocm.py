"""What stands between this installation and a build for an AMD GPU."""

import tvm
from tvm.support import rocm

from accel.errors import AccelError


def _has_device_libraries() -> bool:
    try:
        rocm.callback_rocm_bitcode_path()
    except RuntimeError:
        return False
    return True


def refusal() -> AccelError:
    def has(name: str) -> bool:
        return tvm.get_global_func(name, allow_missing=True) is not None

    parts = {
        "TVM's ROCm code generator (build TVM with USE_LLVM)": has("target.build.rocm"),
        "TVM's ROCm runtime (build TVM with USE_ROCM)": has("device_api.rocm"),
        "the linker ld.lld": bool(rocm.find_lld(required=False)),
        "ROCm's device libraries (ocml.bc and the others)": _has_device_libraries(),
        "accel's own templates and launcher for AMD GPUs (it has only NVIDIA's)": False,
    }
    missing = "; ".join(name for name, present in parts.items() if not present)
    return AccelError(
        f"The tvm backend cannot build for ROCm. Missing: {missing}. With a ROCm build of PyTorch, "
        "move the model to the GPU and choose another backend."
    )
