"""What a run measures, and where it keeps its files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# Each section's function, in `benchmarks.sections`.
SECTIONS = {
    "compare": "compare:workloads",
    "startup": "startup:measure",
    "sample": "compare:other_models",
    "threads": "compare:threads",
    "growth": "growth:measure",
    "guards": "overhead:guards",
    "overhead": "overhead:calls",
    "lora": "lora:measure",
    "quality": "quality:measure",
    "gguf": "gguf_flux:measure",
    "language": "language:measure",
    "by-hand": "compare:by_hand",
    "gpu": "compare:on_gpu",
}
WORKLOADS: tuple[str, ...] = ("unet", "vae-decode", "vae-encode", "clip", "picture")
WORKLOADS += ("flux", "sd3", "wan", "t5", "vit")
CONTENDERS: tuple[str, ...] = ("eager", "accel", "accel-mixed", "accel-int8", "accel-fp32")
CONTENDERS += ("openvino", "openvino-int8", "inductor", "eager-bf16")


@dataclass(frozen=True)
class Plan:
    sections: list[str]
    contenders: list[str]
    workloads: list[str]
    backend: str
    target: str | None
    seed: int
    cases: int
    language_backends: list[str] | None
    tiny: bool
    size: tuple[int, int]
    steps: int
    repeats: int
    work_dir: Path
    out: Path
    overwrite: bool

    @property
    def model_dir(self) -> Path:
        """Holds the seeded weights."""
        return self.work_dir / ("tiny" if self.tiny else "sd15")

    @property
    def store(self) -> Path:
        return self.model_dir / "store"
