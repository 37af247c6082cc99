"""A small model to tune, and ways to look at what a job leaves."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import accel


class Net(nn.Module):
    """Two tasks. The convolution's anchor is used twice, with different epilogues."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 2) for _ in range(2))
        self.head = nn.Conv2d(8, 32, 1)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.first(x).relu() + self.second(x))


def picture() -> Tensor:
    return torch.randn(1, 8, 25, 25)


def tune(work_dir: Path, **arguments: Any) -> Any:
    return accel.tune(Net(), example={"x": picture()}, work_dir=work_dir, **arguments)


def lines(work_dir: Path, name: str = "trials.jsonl") -> list[dict[str, Any]]:
    """The whole lines of every run."""
    texts = (path.read_text() for path in sorted(work_dir.glob(f"tuning/**/{name}")))
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def write(work_dir: Path, name: str, *records: dict[str, Any], run: str = "elsewhere") -> None:
    folder = work_dir / "tuning" / "tvm" / records[0]["target"] / run
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def as_winner(trial: dict[str, Any]) -> dict[str, Any]:
    """The verdict that a machine on which this trial is much faster would have left."""
    return trial | {"use": True, "seconds": trial["default_seconds"] / 100}


def compiled_kernels(work_dir: Path, **arguments: Any) -> list[str]:
    """Compile the model, hold it to eager, and return its kernels' families."""
    model, x = Net(), picture()
    with torch.no_grad():
        expected = model(x)
        actual = accel.compile(model, "tvm", work_dir=work_dir, strict=True, **arguments)(x)
    assert (actual - expected).norm() < 2e-3 * expected.norm()
    (build,) = accel.report(model)["model"].artifacts
    steps = json.loads((build / "plan.json").read_text())["steps"]
    return [step["attrs"]["symbol"].partition("_")[0] for step in steps if step["op"] == "kernel"]


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
