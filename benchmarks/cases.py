"""A seeded sample of models, sizes and batches, which no kernel was tuned to."""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass

MAX_BATCH = 4
# Of a whole batch. A larger case takes each peer minutes a call on a small machine.
MAX_PIXELS = 1024 * 1024
# The sides that each model is drawn at. DDPM's attention is too slow far beyond its own 32.
SIDES = {
    "resnet-50": range(256, 1025, 8),
    "ddpm": range(32, 65, 8),
    "controlnet": range(256, 1025, 8),
    "pixart": range(256, 1025, 16),
    "sd-2.1": range(256, 1025, 8),
    "sdxl": range(256, 1025, 8),
}


@dataclass(frozen=True)
class Case:
    model: str
    width: int
    height: int
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, {self.batch} x {self.width}x{self.height}"


def draw(seed: int, count: int, tiny: bool = False) -> list[Case]:
    """Go round the models, so that each is drawn equally often."""
    source = random.Random(seed)

    def one(model: str) -> Case:
        batch = source.randint(1, MAX_BATCH)
        while True:
            width, height = source.choices(SIDES[model], k=2)
            if batch * width * height <= MAX_PIXELS:
                return Case(model, width, height, batch)

    models = ["ddpm"] if tiny else list(SIDES)
    return [one(model) for model in itertools.islice(itertools.cycle(models), count)]
