"""Clips and sounds, which diffusers' and SciPy's writers put in files."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
from operator import attrgetter
from pathlib import Path
from typing import Any

from accel.errors import AccelError

FPS = 16
FRAME_COUNTS = ["num_frames", "video_length", "frames"]
# The names that pipelines have for a sound's length, and the places where they keep its rate.
DURATIONS = [
    "audio_end_in_s",
    "audio_length_in_s",
    "audio_duration",
    "audio_duration_s",
    "duration",
]
_RATES = ("sample_rate", "vocoder.config.sampling_rate", "vae.config.sampling_rate")
_PACKAGES = {".mp4": ("imageio", "imageio_ffmpeg"), ".wav": ("scipy",)}


def require_writer(suffix: str) -> None:
    if not all(map(importlib.util.find_spec, _PACKAGES.get(suffix, ()))):
        otherwise = ", or end --out in .gif" if suffix == ".mp4" else ""
        raise AccelError(
            f"Nothing that writes {suffix} is installed. Install accel's `media` extra{otherwise}."
        )


def frame_rate(pipe: Any) -> float:
    """The rate that the pipeline tells its model, if it does."""
    parameters = inspect.signature(pipe.__call__).parameters
    rates = (parameters[name].default for name in ("frame_rate", "fps") if name in parameters)
    return next(filter(None, rates), FPS)


def sampling_rate(pipe: Any) -> int:
    for place in _RATES:
        with contextlib.suppress(AttributeError):
            return int(attrgetter(place)(pipe))
    raise AccelError(f"Cannot find {type(pipe).__name__}'s sampling rate. Use accel from Python.")


def write_clip(frames: list[Any], fps: float, path: Path) -> None:
    from diffusers.utils import export_to_gif, export_to_video

    if path.suffix.lower() == ".gif":
        export_to_gif(frames, str(path), fps)
    else:  # By default it would resize the frames to multiples of 16.
        export_to_video(frames, str(path), fps, macro_block_size=2)


def write_sound(sound: Any, rate: int, path: Path) -> None:
    """`sound` is (channel, sample) or (sample,)."""
    import torch
    from scipy.io import wavfile

    wavfile.write(path, rate, torch.as_tensor(sound).float().numpy(force=True).T)
