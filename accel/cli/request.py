"""One call of a pipeline, in the command line's words, and its translation into the pipeline's."""

from __future__ import annotations

import inspect
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from accel.errors import AccelError

# Pipelines agree on every name but the batch's.
_PARAMETERS = {
    "prompt": ["prompt"],
    "negative_prompt": ["negative_prompt"],
    "width": ["width"],
    "height": ["height"],
    "batch": ["num_images_per_prompt", "batch_size"],
    "steps": ["num_inference_steps"],
    "guidance": ["guidance_scale"],
}


@dataclass(frozen=True)
class Request:
    """None leaves a setting to the pipeline."""

    prompt: str | None = None
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    batch: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    origin: str = field(default="the command line", compare=False)

    @classmethod
    def from_flags(cls, args: Namespace) -> Request:
        given = cls(**{f.name: getattr(args, f.name) for f in fields(cls) if f.name in args})
        return replace(given, width=args.size[0], height=args.size[1]) if args.size else given

    def settings(self) -> dict[str, Any]:
        return {name: value for name in _PARAMETERS if (value := getattr(self, name)) is not None}

    def arguments(self, pipe: Any) -> dict[str, Any]:
        """Return the pipeline's keyword arguments, or say which setting it cannot take."""
        kind = type(pipe).__name__
        if self.prompt is None and accepts(pipe, "prompt"):
            raise AccelError(f"{kind} needs a prompt. Give --prompt TEXT or --prompts FILE.")
        if (self.width is None) != (self.height is None):
            raise AccelError(f"{self.origin}: give both width and height, or neither.")
        most_steps = pipe.scheduler.config.get("num_train_timesteps")
        if self.steps and most_steps and self.steps > most_steps:
            raise AccelError(f"{self.origin}: {kind} takes at most {most_steps} steps. Use fewer.")
        arguments = {}
        for name, value in self.settings().items():
            parameter = next((p for p in _PARAMETERS[name] if accepts(pipe, p)), None)
            if parameter is None:
                setting = "size" if name == "width" else name
                raise AccelError(f"{self.origin}: {kind} takes no {setting}. Leave it out.")
            arguments[parameter] = value
        return arguments

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report the ways in which pipelines reject their arguments as the user's mistake."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise AccelError(f"{self.origin}: the pipeline refused the call: {error}") from error
        except RuntimeError as error:
            # On the CPU, PyTorch has no exception type for this.
            if not re.search("out of memory|can't allocate memory", str(error)):
                raise
            raise AccelError(
                f"{self.origin}: out of memory. Use a smaller size or batch."
            ) from error


def example_from_flags(pipe: Any, args: Namespace) -> dict[str, Any]:
    # The prompt's words do not change a build.
    request = replace(Request.from_flags(args), prompt="" if accepts(pipe, "prompt") else None)
    return request.arguments(pipe)


def accepts(pipe: Any, parameter: str) -> bool:
    return parameter in inspect.signature(pipe.__call__).parameters
