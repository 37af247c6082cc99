"""Loads MODEL, and compiles it as the flags say."""

from __future__ import annotations

import functools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import accel
from accel.errors import AccelError, summarise

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CHECKPOINT_SUFFIXES = {".safetensors", ".ckpt"}
_FIXED_BY_EXPORT = (
    *("size", "batch", "steps", "guidance", "beams", "new-tokens", "truncate"),
    *("chat", "image", "mask", "strength", "lora", "variant", "frames", "duration"),
)


def load_model(
    model: str,
    config: str | None = None,
    device: str = "cpu",
    dtype: str = "fp32",
    variant: str | None = None,
) -> Any:
    """Load a pipeline or a transformers model from a hub name, a folder or a checkpoint file."""
    path = Path(model)
    if _looks_local(model) and not path.exists():
        raise AccelError(f"{model} does not exist. Check the path, or give a hub name.")
    if config and not path.is_file():
        raise AccelError("--config is only for a single checkpoint file. Leave it out.")
    if variant and path.is_file():
        raise AccelError("--variant is not for a single checkpoint file. Leave it out.")
    _check_device(device)

    import torch

    torch_dtype = getattr(torch, _DTYPES[dtype])
    try:
        if path.is_file():
            loaded = _from_single_file(model, config, torch_dtype)
        elif is_transformers_model(model):
            loaded = _from_transformers(model, torch_dtype, variant)
        else:
            from diffusers import DiffusionPipeline

            loaded = DiffusionPipeline.from_pretrained(model, dtype=torch_dtype, variant=variant)
    # The loaders raise a dozen unrelated types for a wrong name or a damaged file.
    except Exception as error:
        raise AccelError(
            f"Cannot load {model}: {str(error).strip()}\nMODEL must be a hub name, a folder with a "
            "pipeline's model_index.json or a transformers model's config.json, or a checkpoint "
            "file (see --config)."
        ) from error
    return loaded.to(device)


def is_transformers_model(model: str) -> bool:
    """Tell by MODEL's config.json alone, which is quick."""
    folder = Path(model)
    if (folder / "model_index.json").exists():
        return False
    try:
        file = folder / "config.json"
        if not folder.exists() and not _looks_local(model):
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(model, "config.json"))
        return "model_type" in json.loads(file.read_bytes())
    except Exception:  # Most pipelines have no such file. Loading reports any other cause.
        return False


@functools.lru_cache(maxsize=1)
def tokenizer_of(model: Any) -> Any:
    from transformers import AutoTokenizer

    remedy = "Save the tokenizer in the model's folder, with `tokenizer.save_pretrained`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except Exception as error:
        raise AccelError(
            f"Cannot load the tokenizer of {model.name_or_path} ({summarise(error)}). {remedy}"
        ) from error
    # Without any files, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise AccelError(f"{model.name_or_path} has no tokenizer. {remedy}")
    tokenizer.truncation_side = "right"  # As --truncate says, whatever it was saved with.
    return tokenizer


def is_export(args: Namespace) -> bool:
    """Whether MODEL is a Relax export, whose shapes no flag can change."""
    from accel.tools.exporting import relax

    if not relax.is_export(Path(args.model)):
        return False
    for flag in _FIXED_BY_EXPORT:
        if getattr(args, flag.replace("-", "_")) is not None:
            raise AccelError(
                f"An export's shapes are fixed. Give --{flag} to `accel export` instead."
            )
    return True


def load_from_flags(args: Namespace) -> Any:
    if (args.mask or args.strength is not None) and not args.image:
        raise AccelError("--mask and --strength need a picture to start from. Give --image FILE.")
    for file in filter(None, (args.image, args.mask)):
        load_picture(file)  # Before the model, which takes long.
    model = load_model(args.model, args.config, args.device, args.dtype, args.variant)
    if args.lora:
        _add_lora(model, args.lora)
    return _for_pictures(model, inpaints=bool(args.mask)) if args.image else model


def load_picture(file: str) -> Any:
    """Upright and in RGB, as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(Path(file).expanduser()) as picture:
            upright = ImageOps.exif_transpose(picture)
    except (OSError, Image.DecompressionBombError) as error:
        raise AccelError(
            f"Cannot read the picture {file}: {error}. Give a PNG or a JPEG."
        ) from error
    # Converting would clip 16-bit grey to white.
    is_deep = upright.mode.startswith("I;16")
    return (upright.point(lambda value: value / 257) if is_deep else upright).convert("RGB")


def compile_from_flags(model: Any, args: Namespace, example: dict[str, Any] | None = None) -> None:
    accel.compile(
        model,
        args.backend,
        args.target,
        precision=args.precision,
        components=args.components,
        example=example,
        work_dir=args.work_dir,
        strict=args.strict,
        options=dict(args.option),
    )


def _add_lora(pipe: Any, lora: str) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise AccelError(f"{type(pipe).__name__} takes no LoRA. Leave --lora out.")
    try:
        pipe.load_lora_weights(lora)
    except Exception as error:
        raise AccelError(
            f"Cannot load the LoRA {lora} ({summarise(error)}). It must be made for this kind of "
            "pipeline, and needs `pip install peft`."
        ) from error
    if not any(pipe.get_list_adapters().values()):  # diffusers only logs this.
        raise AccelError(f"No layer of {lora} fits {type(pipe).__name__}. Give a LoRA made for it.")


def _for_pictures(pipe: Any, inpaints: bool) -> Any:
    """The pipeline of the same family and components that starts from a picture."""
    import diffusers

    from accel.model.calling import accepts
    from accel.model.components import is_pipeline

    if not is_pipeline(pipe) or accepts(pipe, "mask_image" if inpaints else "image"):
        return pipe
    family = (
        diffusers.AutoPipelineForInpainting if inpaints else diffusers.AutoPipelineForImage2Image
    )
    try:
        return family.from_pipe(pipe)
    except ValueError as error:
        raise AccelError(
            f"diffusers has no {'inpainting' if inpaints else 'img2img'} pipeline for "
            f"{type(pipe).__name__}. Leave --image out."
        ) from error


def _looks_local(model: str) -> bool:
    path = Path(model)
    return path.is_absolute() or model.startswith(".") or path.suffix in _CHECKPOINT_SUFFIXES


def _from_transformers(model: str, dtype: object, variant: str | None) -> Any:
    """Load the class that the checkpoint was saved from, so that it keeps its head."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    name = next(iter(config.architectures or []), "AutoModel")
    model_class = getattr(transformers, name, transformers.AutoModel)
    return model_class.from_pretrained(model, dtype=dtype, variant=variant, trust_remote_code=False)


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
