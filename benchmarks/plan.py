"""What a run measures, and the jobs that this takes. Importing it does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import draw

SECTIONS = (
    "compare",
    "startup",
    "sample",
    "threads",
    "growth",
    "guards",
    "overhead",
    "lora",
    "quality",
    "language",
    "by-hand",
    "gpu",
)
WORKLOADS = ("unet", "vae-decode", "vae-encode", "clip", "picture")
# Eager goes first because its outputs are the references, which then cost nothing more.
CONTENDERS = ("eager", "accel", "accel-int8", "openvino", "inductor", "eager-bf16", "accel-fp32")
SD_VAE = "stabilityai/sd-vae-ft-mse"
# The VAEs whose accuracy is judged. The last one's activations overflow fp16.
VAES = (SD_VAE, "stabilityai/sdxl-vae")


@dataclass(frozen=True)
class Job:
    """A call, in a process of its own, of a function in `sections` that yields figures."""

    label: str
    function: str
    arguments: tuple[object, ...] = ()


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
        """Holds the seeded weights, and the references that were computed from them."""
        return self.work_dir / ("tiny" if self.tiny else "sd15")

    @property
    def store(self) -> Path:
        return self.model_dir / "store"

    @property
    def language_store(self) -> Path:
        """Apart from the other, which is emptied to time a first call."""
        return self.work_dir / "language" / "store"

    def outputs(self) -> list[Path]:
        """Every file that the run may write to `out`."""
        vaes = ["vae"] if self.tiny else [Path(source).name for source in VAES]
        by_section = {
            "compare": ["times.svg"],
            "quality": ["ddim.png", *(f"{name}.png" for name in vaes)],
            "language": ["language.json"],
        }
        names = [name for section in self.sections for name in by_section.get(section, [])]
        return [self.out / name for name in ("results.json", "results.md", *names)]

    def jobs(self) -> list[Job]:
        comparison = [
            Job(name, "compare:measure", (name,)) for name in CONTENDERS if name in self.contenders
        ]
        # After eager, which leaves most references behind, and outside any contender's memory.
        comparison.insert("eager" in self.contenders, Job("references", "prepare:references"))
        startup = [Job("warm store", "startup:warm")]
        # Comparing accel's picture starts from an empty store too, and building is slow.
        compared = "compare" in self.sections and "accel" in self.contenders
        if not (compared and "picture" in self.workloads):
            startup.insert(0, Job("empty store", "startup:cold"))
        by_section = {
            "compare": comparison,
            "startup": startup,
            "sample": self._sample(),
            "threads": [Job("threads", "scaling:threads")],
            "growth": [Job("growth", "scaling:growth")],
            "guards": [Job("guards", "guards:measure")],
            "overhead": [Job("overhead", "overhead:measure")],
            "lora": [Job("LoRA", "lora:measure")],
            "quality": [
                Job("DDIM", "quality:ddim"),
                Job("photograph", "quality:photograph"),
                Job("ResNet-50", "quality:resnet"),
            ],
            "language": [Job("language", "language:speed"), Job("logits", "language:error")],
            "by-hand": [Job("by hand", "by_hand:measure")],
            "gpu": [Job("GPU", "gpu:measure")],
        }
        jobs = [job for name in SECTIONS if name in self.sections for job in by_section[name]]
        needs_weights = set(self.sections) - {"sample", "quality", "language", "by-hand"}
        return [Job("weights", "prepare:weights"), *jobs] if needs_weights else jobs

    def _sample(self) -> list[Job]:
        chosen = [name for name in CONTENDERS if name in self.contenders and "accel-" not in name]
        jobs = []
        for case in draw(self.seed, self.cases, self.tiny):
            jobs.append(Job(f"weights of {case}", "sample:prepare", (case,)))
            jobs += [Job(f"{name}, {case}", "sample:measure", (case, name)) for name in chosen]
        return jobs
