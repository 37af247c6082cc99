"""Draw a grid of CIFAR-10 pictures eagerly and compiled, and compare the times and the pixels."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMPipeline
from diffusers.utils import make_image_grid, numpy_to_pil
from PIL import Image, ImageOps

import accel
from accel.cli.values import positive_int
from accel.tools import files, pictures, validation

ZOOM, BORDER = 4, 8


def draw(pipe: DDIMPipeline, count: int, steps: int) -> tuple[np.ndarray, float]:
    """Return the pictures, from 0 to 1, and the seconds that they took."""
    generator = torch.Generator().manual_seed(0)
    start = time.perf_counter()
    drawn = pipe(count, generator, num_inference_steps=steps, output_type="np").images
    return drawn, time.perf_counter() - start


def framed(tiles: Image.Image) -> Image.Image:
    return ImageOps.expand(ImageOps.scale(tiles, ZOOM, Image.Resampling.NEAREST), BORDER, "white")


def grid(drawn: np.ndarray, side: int) -> Image.Image:
    return framed(make_image_grid(numpy_to_pil(drawn), side, side))


def is_ours(file: Path) -> bool:
    """It has accel's mark, or is two square grids that are framed as here."""
    panels, tiles = np.array_split(np.asarray(Image.open(file)), 2, 1), np.s_[BORDER:-BORDER:ZOOM]
    redrawn = (np.asarray(framed(Image.fromarray(x[tiles, tiles]))) for x in panels)
    is_square = panels[0].shape[0] == panels[0].shape[1]
    return pictures.is_ours(file) or (is_square and all(map(np.array_equal, panels, redrawn)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="default: %(default)s")
    parser.add_argument("--backend", default="tvm", help="default: %(default)s")
    parser.add_argument(
        "--side", type=positive_int, default=3, help="pictures in a row (default: 3)"
    )
    parser.add_argument("--steps", type=positive_int, default=40, help="DDIM steps (default: 40)")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/demo.png"))
    parser.add_argument("--overwrite", action="store_true", help="even if accel did not draw --out")
    args = parser.parse_args()
    pictures.require_writable(args.out, is_ours, args.overwrite)
    count = args.side**2

    pipe = DDIMPipeline.from_pretrained(args.model)
    call = {"batch_size": count, "num_inference_steps": args.steps}
    validation.require_sensible(pipe, call)
    validation.require_memory(pipe, [call], compiled=False)
    draw(pipe, count, steps=1)  # Keeps paging in the weights out of eager's time.
    eager, eager_seconds = draw(pipe, count, args.steps)

    accel.compile(pipe, backend=args.backend, strict=True)
    _, build_seconds = draw(pipe, count, steps=1)
    compiled, compiled_seconds = draw(pipe, count, args.steps)

    both = make_image_grid([grid(eager, args.side), grid(compiled, args.side)], 1, 2)
    with files.replacing(args.out, is_ours, args.overwrite) as file:
        pictures.write(both, file, {"steps": args.steps, "seed": 0})
    difference = compiled - eager
    print(accel.report(pipe))
    print(f"eager       {eager_seconds:.1f} s")
    print(f"compiled    {compiled_seconds:.1f} s, after a first step of {build_seconds:.1f} s")
    print(f"speed-up    {eager_seconds / compiled_seconds:.2f}x")
    print(
        f"difference  {np.linalg.norm(difference) / np.linalg.norm(eager):.1e} relative L2, "
        f"at most {np.abs(difference).max() * 255:.1f} of 255 in any pixel"
    )
    print(f"saved       {args.out} (eager on the left, compiled on the right)")


if __name__ == "__main__":
    try:
        main()
    except accel.AccelError as error:
        raise SystemExit(error) from None
