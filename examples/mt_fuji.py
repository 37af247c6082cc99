"""Draw "Mt. Fuji in the style of Gauguin" in 50 steps, with any text-to-image checkpoint.

python examples/mt_fuji.py stable-diffusion-v1-5/stable-diffusion-v1-5
"""

import argparse
from pathlib import Path

import torch

import accel
from accel.cli.loading import load_model
from accel.tools import files, pictures, validation

PROMPT = "Mt. Fuji in the style of Gauguin"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a single checkpoint file")
    parser.add_argument("--backend", default="auto", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/mt_fuji.png"))
    parser.add_argument("--overwrite", action="store_true", help="even if accel did not draw --out")
    args = parser.parse_args()
    pictures.require_writable(args.out, pictures.is_ours, args.overwrite)

    # This only chooses between diffusers' own from_pretrained and from_single_file.
    pipe = load_model(args.model)
    validation.require_sensible(pipe, {"num_inference_steps": args.steps})
    accel.compile(pipe, backend=args.backend)

    generator = torch.Generator().manual_seed(0)
    picture = pipe(PROMPT, num_inference_steps=args.steps, generator=generator).images[0]
    with files.replacing(args.out, pictures.is_ours, args.overwrite) as file:
        pictures.write(picture, file, {"prompt": PROMPT, "steps": args.steps, "seed": 0})
    print(accel.report(pipe))
    print(f"Saved {args.out}")


if __name__ == "__main__":
    try:
        main()
    except accel.AccelError as error:
        raise SystemExit(error) from None
