"""Clips and sounds on the command line."""

import importlib.util

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from tests import models

FLAGS = "--backend eager --components transformer --strict --prompt fox --steps 2 --seed 1"
CLIP = f"generate video {FLAGS} --size 48x32 --frames 5"


@models.seeded
def video():
    sizes = dict(
        num_attention_heads=2, attention_head_dim=12, freq_dim=16, ffn_dim=32, num_layers=1
    )
    return diffusers.WanPipeline(
        tokenizer=models.tokenizer(),
        text_encoder=models.t5(),
        transformer=diffusers.WanTransformer3DModel(**sizes, text_dim=models.TEXT_WIDTH),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


@models.seeded
def audio():
    width = models.TEXT_WIDTH
    sizes = dict(sample_size=16, in_channels=4, out_channels=4, num_layers=1, time_proj_dim=8)
    sizes |= dict(attention_head_dim=8, num_attention_heads=2, num_key_value_attention_heads=2)
    sizes |= dict(cross_attention_dim=16, cross_attention_input_dim=width)
    layers = dict(downsampling_ratios=[2], channel_multiples=[1], decoder_input_channels=4)
    return diffusers.StableAudioPipeline(
        tokenizer=models.tokenizer(),
        text_encoder=models.t5(),
        projection_model=diffusers.StableAudioProjectionModel(width, width, 0, 8),
        transformer=diffusers.StableAudioDiTModel(**sizes, global_states_input_dim=2 * width),
        vae=diffusers.AutoencoderOobleck(8, **layers, decoder_channels=4, sampling_rate=10),
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(),
    )


def made_by(pipe, **arguments):
    return pipe("fox", num_inference_steps=2, generator=torch.manual_seed(1), **arguments)[0][0]


def test_a_clip(run):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    (pipe := video()).save_pretrained("video")
    run(f"{CLIP} --fps 10 --out fox.gif")
    assert Image.open("fox.gif").info["duration"] == 100
    frames = [np.array(x.convert("RGB")) for x in ImageSequence.Iterator(Image.open("fox.gif"))]
    expected = made_by(pipe, width=48, height=32, num_frames=5)
    assert np.abs(np.array(frames) / 255 - expected).mean() < 0.2 * expected.std()
    assert run(f"{CLIP} --batch 2 --out clips").split() == ["clips/0001.mp4", "clips/0002.mp4"]
    assert ffmpeg.count_frames_and_secs("clips/0002.mp4")[0] == 5
    assert "End --out in .mp4 or .gif" in run(f"{CLIP} --out fox.png", status=1)


def test_a_pipeline_with_another_name_for_its_frames(run):
    sizes = dict(num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16, patch_size=2)
    sizes |= dict(in_channels=4, out_channels=8, sample_size=8, video_length=3)
    sizes |= dict(caption_channels=models.TEXT_WIDTH, norm_type="ada_norm_single")
    transformer = diffusers.LatteTransformer3DModel(**sizes)
    parts = models.tokenizer(), models.t5(), models.vae(), transformer, models.ddim()
    diffusers.LattePipeline(*parts).save_pretrained("latte")
    run(f"generate latte {FLAGS} --frames 3 --out fox.gif")
    assert Image.open("fox.gif").n_frames == 3


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_sound(run):
    wavfile = pytest.importorskip("scipy.io.wavfile")
    (pipe := audio()).save_pretrained("audio")
    run(f"generate audio {FLAGS} --duration 2.5 --out fox.wav")
    rate, samples = wavfile.read("fox.wav")
    assert (rate, samples.shape) == (10, (25, 2))
    np.testing.assert_allclose(samples.T, made_by(pipe, audio_end_in_s=2.5), rtol=1e-3, atol=1e-4)


def test_a_missing_writer_is_reported_before_the_model_is_loaded(run, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "`media` extra, or end --out in .gif" in run("generate ./typo --out a.mp4", status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out x --frames 5", "takes no frames"),
        ("--out x --fps 5", "makes no clips"),
        ("--out x.gif", "Cannot save pictures as .gif"),
    ],
)
def test_a_pipeline_that_draws_pictures(run, flags, message):
    assert message in run(f"generate sd --prompt fox {flags}", status=1)
