import shlex
from pathlib import Path

import pytest
import transformers
from tokenizers import pre_tokenizers

import accel
from accel.cli import main
from tests import models


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.stable_diffusion().save_pretrained(folder / "sd")
    models.ddpm().save_pretrained(folder / "ddpm")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder / "lm")
    sizes = dict(vocab_size=len(vocab), n_embd=32, n_layer=1, n_head=2, n_positions=128)
    text = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    lm = models.seeded(transformers.GPT2LMHeadModel)(text)
    lm.save_pretrained(folder / "lm")
    lm.save_pretrained(folder / "lm-alone")
    image = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16], depths=[1])
    models.seeded(transformers.ResNetForImageClassification)(image).save_pretrained(
        folder / "resnet"
    )
    return folder


@pytest.fixture
def run(saved, tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds the saved models, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    for model in saved.iterdir():
        Path(model.name).symlink_to(model)

    def run(command, status=0):
        actual = main(shlex.split(command))
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def reports(monkeypatch):
    """Return a function that gives the report of the last model that a command compiled."""
    pipes, compile_ = [], accel.compile
    monkeypatch.setattr(accel, "compile", lambda *a, **k: pipes.append(compile_(*a, **k)))
    return lambda: accel.report(pipes[-1])
