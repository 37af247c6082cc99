"""Make a folder that checks and times accel on a GPU machine with only Python and PyTorch.

    python -m scripts.gpu_bundle --target nvidia/nvidia-h100 --out work_dirs/gpu-bundle
    python check.py     # in that folder, on the GPU machine

It holds accel, what accel depends on, the GPU's contract tests, and every build that they need.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from accel_backends.tvm.cuda.hardware import gpu_for
from packaging.requirements import Requirement

import accel
from scripts.gpu_bundle import check, collect
from scripts.gpu_bundle.cases import CASES
from scripts.gpu_bundle.parts import CONTRACT
from scripts.gpu_bundle.prebuilt import DRIVER, ROOT, PrebuiltBackend
from tests.backends.cuda.simulator import stub
from tests.backends.cuda.simulator.driver import Driver, install

MAX_BYTES = 64 * 2**20
_NAME = "accel-diffusers"
_SOURCES = (
    *("accel", "scripts", "tests/backends/cuda/simulator", "tests/conftest.py", "tests/models.py"),
    *("tests/contract/pairs.py", CONTRACT, "docs/supported.md", "pyproject.toml"),
)
# PyTorch brings the first ones, and nothing is downloaded there.
_LEFT_OUT = {"torch", "setuptools", "hf-xet"}
_UNUSED = ("__pycache__", "*.c", "*.cpp", "*.h", "*.a", "*.pyx", "*.pxd", "*.pxi", "*.pyi")
_PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
_PLATFORMS += ["--platform=manylinux2014_x86_64"]


def _pinned(names: list[str]) -> list[str]:
    """These distributions and all that they need, in the versions that are installed here."""
    found: dict[str, str] = {}
    for name in names:
        each = metadata.distribution(name)
        if each.name not in found and each.name.replace("_", "-") not in _LEFT_OUT:
            found[each.name] = each.version
            needs = map(Requirement, each.requires or [])
            names += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
    return [f"{name}=={version}" for name, version in found.items() if name != _NAME]


def _add_packages(root: Path, python: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--only-binary=:all:", f"--python-version={python}", *_PLATFORMS, f"--target={root}"]
    subprocess.run([*pip, *_pinned([_NAME, "cuda-bindings", "peft", "pytest"])], check=True)
    for tests in [*root.glob("*/**/tests"), root / "bin"]:
        shutil.rmtree(tests, ignore_errors=True)
    shutil.copytree(ROOT / "backends" / "accel_backends", root / "accel_backends")
    for name in _SOURCES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / name)
    version = metadata.version(_NAME)
    (info := root / f"accel_diffusers-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {version}\n")
    backends = {x.name: x.value for x in metadata.entry_points(group="accel.backends")}
    backends["tvm"] = f"{PrebuiltBackend.__module__}:{PrebuiltBackend.__name__}"
    lines = ["[accel.backends]", *map(" = ".join, backends.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def _pack(root: Path, file: Path) -> None:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if any(map(Path(member.name).match, _UNUSED)) else member

    with tarfile.open(file, "w:xz", preset=1) as archive:
        archive.add(root, ".", filter=wanted)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", required=True, help="such as nvidia/geforce-rtx-3070")
    parser.add_argument("--out", type=Path, required=True, help="a folder that does not exist yet")
    parser.add_argument("--python", default="3.12", help="the GPU machine's")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("-k", default="", help="pytest's choice of contract tests")
    args = parser.parse_args()
    if args.out.exists() or args.out.is_symlink():
        parser.error(f"{args.out} exists already; remove it or choose another --out")
    if torch.cuda.is_available():
        parser.error("this machine has a GPU, so run `make gpu-check` instead")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        try:
            gpu = gpu_for(args.target, torch.device("cpu"))
            _add_packages(root, args.python)
            (root / DRIVER).mkdir()
            install(stub.write(root / DRIVER))
            Driver.current = Driver(gpu.capability)  # Or the tests would be skipped.
            for case in args.cases:
                collect.for_case(case, args.target, root)
            collect.for_tests(args.k, args.target, root)
        except (accel.AccelError, subprocess.CalledProcessError) as error:
            parser.error(str(error))
        manifest = dict(target=args.target, capability=gpu.capability, python=args.python)
        manifest |= dict(cases=args.cases, tests=args.k, spills=collect.spills(root))
        args.out.mkdir(parents=True)
        _pack(root, args.out / check.ARCHIVE)
    (args.out / check.MANIFEST).write_text(json.dumps(manifest, indent=1))
    shutil.copy(check.__file__, args.out)
    size = sum(path.stat().st_size for path in args.out.iterdir())
    print(f"{args.out}: {size / 2**20:.1f} MiB. Kernels that spill: {len(manifest['spills'])}.")
    if size > MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES // 2**20} MiB.")


if __name__ == "__main__":
    main()
