"""Check and time accel on this machine's GPU, and write the findings as one JSON file.

Each part has a process of its own, so the check goes on after a fault. It exits with 1 if a part
of accel's has failed. This file needs only Python: the rest is in the archive beside it.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

ARCHIVE, MANIFEST, SIMULATED = "bundle.tar.xz", "manifest.json", "ACCEL_SIMULATED_CAPABILITY"
# In order, with those that compile for minutes last.
QUICK, SLOW = ("eager", "tvm", "tvm-own-kernels", "tiles"), ("torch.compile", "inductor")
_MOST_QUICK_SECONDS = 150
# Against eager in 16 bits, so both sides' rounding counts. Each report has the error against fp32.
_MOST_ERROR = 0.1


class Check:
    def __init__(self, root: Path, seconds: float, settings: dict[str, str]) -> None:
        self._root, self._deadline = root, time.monotonic() + seconds
        self._settings = os.environ | settings | {"PYTHONPATH": str(root), "HF_HUB_OFFLINE": "1"}
        self._settings["ACCEL_WORK_DIR"] = self._settings["ACCEL_TEST_WORK_DIR"] = f"{root}/work"

    def part(self, *arguments: str) -> dict[str, Any]:
        """Its findings, and a "fault" if it did not end well."""
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            return {"fault": "no time was left"}
        if arguments[-1] not in SLOW and SIMULATED not in self._settings:
            seconds = min(seconds, _MOST_QUICK_SECONDS)
        file, log = self._root / "findings.json", self._root / "log.txt"
        file.write_text("{}")
        command = [sys.executable, "-m", "scripts.gpu_bundle.parts", str(file), *arguments]
        with log.open("w") as output:
            child = subprocess.Popen(
                command,
                cwd=self._root,
                env=self._settings,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = child.wait(seconds)
            fault = f"status {status}" if status else None
        except subprocess.TimeoutExpired:
            fault = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # With any compilers that it started.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        findings = {}
        with contextlib.suppress(ValueError):  # It was stopped in the middle of a write.
            findings = json.loads(file.read_text())
        if not fault and not findings.get("error", 0) <= _MOST_ERROR:
            fault = "its result differs from eager's"
        tail = log.read_text(errors="replace")[-3000:]
        return findings | ({"fault": fault, "output": tail} if fault else {})

    def contract(self, expression: str) -> dict[str, Any]:
        """A fault spoils a process's GPU, so the tests after one go on in a new process."""
        tests: dict[str, Any] = {}
        faults: dict[str, Any] = {}
        while True:
            found = self.part("contract", "-k", expression, *(f"--deselect={x}" for x in tests))
            fault: dict[str, Any] = {x: found.pop(x) for x in ("fault", "output") if x in found}
            tests, faults = tests | found, faults or fault
            if not (fault and found):
                if not faults and "passed" not in [test["outcome"] for test in tests.values()]:
                    faults = {"fault": "no test has run"}
                return {"tests": tests, **faults}


def main() -> int:
    here = Path(__file__).parent
    manifest = json.loads((here / MANIFEST).read_bytes())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", nargs="+", default=["*"], help="parts, such as 'sd15/*'")
    parser.add_argument("-k", default=manifest["tests"], help="pytest's choice of contract tests")
    parser.add_argument("--seconds", type=float, default=540, help="for all parts together")
    parser.add_argument("--simulate", action="store_true", help="run the PTX on the CPU")
    args = parser.parse_args()
    if manifest["python"] != "{}.{}".format(*sys.version_info):
        parser.error(f"this bundle is for Python {manifest['python']}; make one with --python")
    names = [f"{case}/{each}" for case in manifest["cases"] for each in QUICK] + ["contract"]
    if not args.simulate:
        names += [f"{x}/{each}" for each in SLOW for x in manifest["cases"] if x != "tiny"]
    if not (chosen := [x for x in names if any(fnmatch.fnmatch(x, each) for each in args.only)]):
        parser.error(f"--only matches none of the parts: {', '.join(names)}")

    results: dict[str, Any] = {"bundle": manifest, "simulated": args.simulate}
    settings = {SIMULATED: str(manifest["capability"])} if args.simulate else {}
    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder), args.seconds, settings)
        with tarfile.open(here / ARCHIVE) as archive:
            archive.extractall(folder, filter="data")
        for name in ("machine", *chosen):
            found = check.contract(args.k) if name == "contract" else check.part(*name.split("/"))
            results[name] = found
            args.out.write_text(json.dumps(results, indent=1), encoding="utf-8")
            figures = (f"{key} {found[key]:.3g}" for key in ("seconds", "error") if key in found)
            print(f"{name:24}", *figures, found.get("fault", ""), flush=True)
    ours = ["machine", *(name for name in chosen if not name.endswith("torch.compile"))]
    return int(any("fault" in results[name] for name in ours))


if __name__ == "__main__":
    sys.exit(main())
