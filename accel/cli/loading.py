"""Loads MODEL, and compiles it as the flags say."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import accel
from accel.errors import AccelError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CHECKPOINT_SUFFIXES = {".safetensors", ".ckpt"}


def load_pipeline(
    model: str, config: str | None = None, device: str = "cpu", dtype: str = "fp32"
) -> Any:
    """Load a pipeline from a hub name, a folder or a single checkpoint file."""
    path = Path(model)
    looks_local = path.is_absolute() or model.startswith(".") or path.suffix in _CHECKPOINT_SUFFIXES
    if looks_local and not path.exists():
        raise AccelError(f"{model} does not exist. Check the path, or give a hub name.")
    if config and not path.is_file():
        raise AccelError("--config is only for a single checkpoint file. Leave it out.")
    _check_device(device)

    import torch
    from diffusers import DiffusionPipeline

    torch_dtype = getattr(torch, _DTYPES[dtype])
    try:
        if path.is_file():
            pipe = _from_single_file(model, config, torch_dtype)
        else:
            pipe = DiffusionPipeline.from_pretrained(model, dtype=torch_dtype)
    # The loaders raise a dozen unrelated types for a wrong name or a damaged file.
    except Exception as error:
        raise AccelError(
            f"Cannot load {model}: {str(error).strip()}\nMODEL must be a diffusers pipeline's hub "
            "name, a folder with a model_index.json, or a checkpoint file (see --config)."
        ) from error
    return pipe.to(device)


def is_export(args: Namespace) -> bool:
    """Whether MODEL is a Relax export, whose shapes no flag can change."""
    from accel.exporting import relax

    if not relax.is_export(Path(args.model)):
        return False
    for flag in ("size", "batch", "steps", "guidance"):
        if getattr(args, flag) is not None:
            raise AccelError(
                f"An export's shapes are fixed. Give --{flag} to `accel export` instead."
            )
    return True


def load_from_flags(args: Namespace) -> Any:
    return load_pipeline(args.model, args.config, args.device, args.dtype)


def compile_from_flags(pipe: Any, args: Namespace, example: dict[str, Any] | None = None) -> None:
    accel.compile(
        pipe,
        args.backend,
        args.target,
        precision=args.precision,
        components=args.components,
        example=example,
        work_dir=args.work_dir,
        strict=args.strict,
        options=dict(args.option),
    )


def _check_device(device: str) -> None:
    import torch

    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise AccelError(f"Cannot use the device {device!r}: {cause}. Try --device cpu.") from error


def _from_single_file(file: str, config: str | None, dtype: object) -> Any:
    """diffusers infers the configuration from the file, but leaves the class to its caller."""
    import diffusers
    from diffusers.loaders import single_file_utils

    if config is None:
        checkpoint = single_file_utils.load_single_file_checkpoint(file)
        config = single_file_utils.fetch_diffusers_config(checkpoint)[
            "pretrained_model_name_or_path"
        ]
        del checkpoint
    pipeline_class = getattr(
        diffusers, diffusers.DiffusionPipeline.load_config(config)["_class_name"]
    )
    return pipeline_class.from_single_file(file, config=config, dtype=dtype)
