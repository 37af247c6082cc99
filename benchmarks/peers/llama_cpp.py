"""llama.cpp, timed by its own `llama-bench`.

That program feeds random tokens and chooses none, so its times leave out the work of sampling.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch

from accel.machine import has_bf16
from accel.support.timing import Times
from benchmarks.measure import median


@dataclass(frozen=True)
class Timing:
    time: Times
    settings: str


def measure(
    model: Any, bits: int, prompt: int, new: int, repeats: int, folder: Path
) -> tuple[Timing, Timing]:
    """Return the time of the prompt and of each later token, each under its fastest settings.

    Every matrix has so many bits. A usual Q4_0 file has more in the output layer, and is slower.
    """
    prefill, decode = [], []
    kinds = {16: ["F16", "BF16"] if has_bf16() else ["F16"], 8: ["Q8_0"], 4: ["Q4_0"]}
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        for kind in kinds[bits]:
            file = Path(aside, f"{kind}.gguf")
            convert(model, file, gguf.GGMLQuantizationType[kind])
            prefill += _bench(file, repeats, 1, f"-p {prompt} -n 0")
            decode += _bench(file, repeats, new - 1, f"-p 0 -n {new - 1} -d {prompt}")
    return min(prefill, key=median), min(decode, key=median)


def _bench(file: Path, repeats: int, tokens: int, test: str) -> list[Timing]:
    threads = torch.get_num_threads()
    flags = f"{test} -t {threads} -r {repeats} -ngl 0 -fa 0,1 -o json".split()
    run = subprocess.run(["llama-bench", "-m", file, *flags], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"llama-bench failed: {run.stderr.strip()[-200:]}")
    return [
        Timing(
            Times.of(nanoseconds / 1e9 / tokens for nanoseconds in each["samples_ns"]),
            f"build {each['build_number']}, {file.stem}, {each['n_threads']} threads, "
            f"flash attention {'on' if each['flash_attn'] else 'off'}",
        )
        for each in json.loads(run.stdout)
    ]


def convert(model: Any, file: Path, kind: gguf.GGMLQuantizationType) -> None:
    """Write a Llama's weights and sizes. The timing needs no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, where transformers pairs a head's halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            weight = weight.reshape(parameter.shape)
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(weight.numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight"]) or name, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
