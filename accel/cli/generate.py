"""`accel generate`."""

from __future__ import annotations

import functools
import secrets
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from accel.cli import flags, media, values
from accel.cli.examples import arguments
from accel.cli.loading import (
    compile_from_flags,
    is_transformers_model,
    load_from_flags,
    tokenizer_of,
)
from accel.cli.output import CLIPS, PICTURES, SOUNDS, TEXTS, Kind, Output, kind_named_by
from accel.cli.prompts import requests_from_flags
from accel.errors import AccelError


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(
        commands,
        "generate",
        run,
        'accel generate ./dreamshaper.safetensors --prompt "a red fox" --out fox.png',
        "accel generate ./my-pipeline --prompts prompts.txt --size 512x768 --out pictures",
        "accel generate google/ddpm-cifar10-32 --steps 50 --batch 4 --out pictures",
        'accel generate ./my-video-pipeline --prompt "a fox runs" --frames 17 --out fox.mp4',
        'accel generate openai-community/gpt2 --prompt "Once upon a time" --new-tokens 40',
    )
    flags.add_prompt_flags(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        metavar="PATH",
        help="a .png, .jpg, .webp, .mp4, .gif, .wav or .txt file, or a folder in which to add "
        "0001.png and so on; without it, a language model's text is printed",
    )
    add("--overwrite", action="store_true", help="replace the file that --out names")
    add("--fps", type=values.positive_int, metavar="N", help="the rate at which a clip is played")
    flags.add_model_flags(parser)
    parser.set_defaults(usage_error=parser.error)


def run(args: Namespace) -> None:
    """Make pictures, clips or sounds with a pipeline, or continue text with a language model."""
    requests = requests_from_flags(args)
    # Text needs a prompt and pictures need --out, so with neither there is nothing to look up.
    writes = (args.out or requests[0].prompt is not None) and is_transformers_model(args.model)
    if not writes and not args.out:
        otherwise = "or for a language model a prompt"
        if requests[0].prompt is not None:
            otherwise = f"since no language model was found at {args.model}"
        args.usage_error(f"the following arguments are required: --out, {otherwise}")
    count = sum(request.batch or 1 for request in requests)
    kind = TEXTS if writes else kind_named_by(args.out)
    output = args.out and Output(args.out, count, args.overwrite, kind)
    model = load_from_flags(args)

    from accel.model.components import is_language_model
    from accel.tools import validation

    if writes and not is_language_model(model):
        raise AccelError(
            f"{type(model).__name__} is neither a pipeline nor a causal language model, so it "
            "generates nothing. `accel bench`, `profile`, `compile` and `export` take it."
        )
    if not writes and (made := _kind_made_by(model)) is not kind:
        kind, output = made, Output(args.out, count, args.overwrite, made)
    if args.fps and kind is not CLIPS:
        raise AccelError(f"{type(model).__name__} makes no clips. Leave --fps out.")
    rate = media.sampling_rate(model) if kind is SOUNDS else 0
    calls = [arguments(model, request) for request in requests]
    compile_from_flags(model, args)
    validation.require_memory(model, calls, compiled=True)
    start = time.perf_counter()
    for request, call in zip(requests, calls, strict=True):
        seed = secrets.randbits(32) if request.seed is None else request.seed
        with request.blamed():
            results = [] if writes else _results(model, kind, call, seed)
            texts = _texts(model, call, seed) if writes else []
        for result in results:
            if kind is CLIPS:
                fps = args.fps or media.frame_rate(model)
                path = output.write(functools.partial(media.write_clip, result, fps))
            elif kind is SOUNDS:
                path = output.write(functools.partial(media.write_sound, result, rate))
            else:
                path = output.save(result, {**request.settings(), "seed": seed})
            print(path, flush=True)
        for text in texts:
            print(output.save_text(text) if output else text, flush=True)
        if texts and not any(map(str.strip, texts)):
            may_chat = tokenizer_of(model).chat_template and not request.chat
            hint = "It has a chat template: try --chat." if may_chat else "Try another prompt."
            print(f"accel: the model ended its text at once. {hint}", file=sys.stderr)
    seconds = time.perf_counter() - start
    print(f"accel: generated in {seconds:.1f} s, with any first build.", file=sys.stderr)


def _kind_made_by(pipe: Any) -> Kind:
    from accel.model.calling import accepts

    if any(accepts(pipe, name) for name in media.FRAME_COUNTS):
        return CLIPS
    return SOUNDS if any(accepts(pipe, name) for name in media.DURATIONS) else PICTURES


def _results(pipe: Any, kind: Kind, call: dict[str, Any], seed: int) -> Any:
    import torch
    from PIL.Image import Image

    call = call | {"generator": torch.Generator().manual_seed(seed)}
    if kind is not CLIPS:
        return pipe(**call)[0]  # Its name differs between pipelines.
    clips = pipe(**call, output_type="pil")[0]
    return [clips] if isinstance(clips[0], Image) else clips  # Some have no batch.


def _texts(model: Any, call: dict[str, Any], seed: int) -> list[str]:
    from accel.model import calling

    tokens = calling.run(model, {**call, "return_dict_in_generate": False}, seed)
    new = tokens[:, call["input_ids"].shape[1] :]
    return tokenizer_of(model).batch_decode(new, skip_special_tokens=True)
