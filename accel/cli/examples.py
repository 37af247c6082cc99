"""Turns a request into the keyword arguments of a pipeline, of `generate` or of a `forward`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from accel.cli.loading import load_picture, tokenizer_of
from accel.cli.media import DURATIONS, FRAME_COUNTS
from accel.cli.request import Request
from accel.errors import AccelError

NEW_TOKENS = 64
_STOCK_PROMPT = "The lighthouse keeper climbed the stairs, looked out over the sea, and"
_IMAGE_SIDE = 224
# Pipelines agree on every name but the batch's and the length of a clip or a sound.
_PIPELINE_PARAMETERS = {
    "prompt": ["prompt"],
    "negative_prompt": ["negative_prompt"],
    "width": ["width"],
    "height": ["height"],
    "batch": [*(f"num_{x}_per_prompt" for x in ("images", "videos", "waveforms")), "batch_size"],
    "frames": FRAME_COUNTS,
    "duration": DURATIONS,
    "steps": ["num_inference_steps"],
    "guidance": ["guidance_scale"],
    "image": ["image"],
    "mask": ["mask_image"],
    "strength": ["strength"],
}


def example_from_flags(model: Any, args: Namespace) -> dict[str, Any]:
    return example(model, Request.from_flags(args))


def example(model: Any, request: Request) -> dict[str, Any]:
    """A call to build or measure with: it needs no prompt, and text never ends early."""
    import torch

    from accel.model.calling import accepts
    from accel.model.components import is_pipeline

    if request.prompt is None and _takes_prompt(model):
        request = replace(request, prompt=_STOCK_PROMPT)
    call = arguments(model, request)
    if "max_new_tokens" in call:
        call["min_new_tokens"] = call["max_new_tokens"]
    if request.seed is not None and is_pipeline(model) and accepts(model, "generator"):
        call["generator"] = torch.Generator().manual_seed(request.seed)
    return call


def arguments(model: Any, request: Request) -> dict[str, Any]:
    """Return the model's keyword arguments, or say which setting it cannot take."""
    from accel.model.components import is_language_model, is_pipeline

    kind = type(model).__name__
    if request.prompt is None and _takes_prompt(model):
        raise AccelError(f"{kind} needs a prompt. Give --prompt TEXT or --prompts FILE.")
    if (request.width is None) != (request.height is None):
        raise AccelError(f"{request.origin}: give both width and height, or neither.")
    with request.blamed():
        if is_pipeline(model):
            return _for_pipeline(model, request)
        if is_language_model(model):
            return _for_generation(model, request)
        if model.main_input_name == "pixel_values" and not model.config.is_encoder_decoder:
            return _for_image_model(model, request)
        if model.main_input_name == "input_ids" and not model.config.is_encoder_decoder:
            _allow_only({"prompt", "batch", "truncate"}, model, request)
            return _tokens(model, request, new_tokens=0)
    raise AccelError(
        f"The command line cannot make an input for {kind}. Use accel from Python, and pass "
        "`example` with the keyword arguments of one call."
    )


def _takes_prompt(model: Any) -> bool:
    from accel.model.calling import accepts
    from accel.model.components import is_pipeline

    return accepts(model, "prompt") if is_pipeline(model) else model.main_input_name == "input_ids"


def _allow_only(known: Collection[str], model: Any, request: Request) -> None:
    for name in request.settings():
        if name not in known:
            setting = "size" if name == "width" else name
            kind = type(model).__name__
            raise AccelError(f"{kind} takes no {setting}. Leave it out.")


def _for_pipeline(pipe: Any, request: Request) -> dict[str, Any]:
    from PIL import Image

    from accel.model.calling import accepts
    from accel.tools import validation

    parameters = {
        name: parameter
        for name, candidates in _PIPELINE_PARAMETERS.items()
        for parameter in reversed(candidates)
        if accepts(pipe, parameter)
    }
    _allow_only([*parameters, *["width", "height"] * bool(request.image)], pipe, request)
    settings, most_steps = request.settings(), pipe.scheduler.config.get("num_train_timesteps")
    pictures = {
        name: load_picture(settings[name]) for name in ("image", "mask") if settings.get(name)
    }
    if image := pictures.get("image"):
        size = request.width or image.width // 8 * 8, request.height or image.height // 8 * 8
        settings |= {"width": size[0], "height": size[1]}
    call = {parameters.get(name, name): value for name, value in settings.items()}
    validation.require_sensible(pipe, call, most_steps)
    for name, picture in pictures.items():
        call[parameters[name]] = picture.resize(size, Image.Resampling.LANCZOS)
    # Some pipelines take their size from the picture alone.
    return {name: value for name, value in call.items() if name in parameters.values()}


def _for_generation(model: Any, request: Request) -> dict[str, Any]:
    _allow_only({"prompt", "batch", "beams", "new_tokens", "truncate", "chat"}, model, request)
    new_tokens = request.new_tokens or NEW_TOKENS
    call = {**_tokens(model, request, new_tokens), "max_new_tokens": new_tokens}
    if request.beams:
        call["num_beams"] = request.beams
    return call


def _tokens(model: Any, request: Request, new_tokens: int) -> dict[str, Any]:
    from accel.tools.validation.sizes import require_tokens

    encoded = tokenizer_of(model)(
        _as_chat(model, request) if request.chat else request.prompt,
        add_special_tokens=not request.chat,
        truncation=request.truncate is not None and not request.chat,
        max_length=None if request.chat else request.truncate,
        return_tensors="pt",
        return_token_type_ids=False,
        verbose=False,
    )
    length = encoded["input_ids"].shape[1]
    if not length:
        raise AccelError("the prompt is empty. Give it some text.")
    most = getattr(model.config, "max_position_embeddings", None)
    if most and length + new_tokens > most:
        more = f" and {new_tokens} new ones" if new_tokens else ""
        raise AccelError(
            f"the prompt's {length} tokens{more} are more than the {most} that "
            f"the model holds. Lower --truncate{' or --new-tokens' if new_tokens else ''}."
        )
    require_tokens(model, request.batch or 1, length, request.beams or 1, new_tokens)
    return {
        name: ids.repeat(request.batch or 1, 1).to(model.device) for name, ids in encoded.items()
    }


def _as_chat(model: Any, request: Request) -> str:
    """The prompt is truncated first, since the template's end is what asks for an answer."""
    tokenizer, text = tokenizer_of(model), request.prompt
    if not tokenizer.chat_template:
        raise AccelError(f"{model.name_or_path} has no chat template. Leave --chat out.")
    if request.truncate:
        text = tokenizer.decode(
            tokenizer.encode(text, add_special_tokens=False)[: request.truncate]
        )
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )


def _for_image_model(model: Any, request: Request) -> dict[str, Any]:
    import torch

    from accel.tools.validation.sizes import require_pictures

    _allow_only({"width", "height", "batch"}, model, request)
    side = getattr(model.config, "image_size", _IMAGE_SIDE)
    height, width = (side, side) if isinstance(side, int) else side
    channels = getattr(model.config, "num_channels", 3)
    batch, width, height = request.batch or 1, request.width or width, request.height or height
    require_pictures(batch, width, height)
    shape = batch, channels, height, width
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(request.seed or 0))
    return {"pixel_values": noise.to(model.device, model.dtype)}
