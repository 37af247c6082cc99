"""The models that are measured. Seeded weights are saved once, and loaded as a user's are."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from accel.tools import files
from benchmarks.plan import Plan

# A model, and the keyword arguments of one call. The first of them changes from call to call.
Workload = tuple[Any, dict[str, Any]]
Load = Callable[[], Workload]

diffusers.logging.disable_progress_bar()
transformers.logging.disable_progress_bar()


def saved(plan: Plan, name: str, make: Callable[[], Any]) -> Path:
    folder = plan.model_dir / name
    if not folder.exists():
        torch.manual_seed(0)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.staging(folder.parent) as staging:
            make().save_pretrained(partial := Path(staging, name))
            partial.rename(folder)
    return folder


def seeded(plan: Plan, name: str, kind: Any, *args: Any, **config: Any) -> Any:
    return kind.from_pretrained(saved(plan, name, lambda: kind(*args, **config)))


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(vocabulary: int, count: int) -> torch.Tensor:
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(2))


def photograph(size: tuple[int, int], name: str = "astronaut") -> torch.Tensor:
    """One of scikit-image's, as a batch of one, from -1 to 1."""
    import skimage.data  # IPEX's environment lacks it.

    pixels = np.array(Image.fromarray(getattr(skimage.data, name)()).resize(size))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
