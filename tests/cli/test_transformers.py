"""Language and image models as MODEL."""

from pathlib import Path

import onnxruntime
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer


def continuation(prompt, keep=None, **settings):
    tokenizer = AutoTokenizer.from_pretrained("lm")
    ids = tokenizer(prompt, return_tensors="pt").input_ids[:, :keep]
    tokens = AutoModelForCausalLM.from_pretrained("lm").generate(ids, **settings)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def test_generate_prints_eagers_text_from_what_compile_built(run, reports):
    flags = "--backend eager --strict --beams 2 --new-tokens 6"
    run(f"compile lm {flags}")
    printed = run(f"generate lm {flags} --prompt 'a red fox'")
    assert printed == continuation("a red fox", num_beams=2, max_new_tokens=6) + "\n"
    assert (reports()["model"].builds, reports()["model"].compiled_calls) == (0, 6)


def test_each_row_of_a_prompt_file_is_continued_with_its_own_settings(run):
    Path("rows.jsonl").write_text(
        '{"text": "../a café", "max_new_tokens": 3}\n{"prompt": "a heron", "truncate": 4}', "utf-8"
    )
    printed = run("generate lm --backend eager --prompts rows.jsonl --new-tokens 5 --out texts")
    assert printed.split() == ["texts/0001.txt", "texts/0002.txt"]
    assert [Path(file).read_bytes().decode() for file in printed.split()] == [
        continuation("../a café", max_new_tokens=3),
        continuation("a heron", keep=4, max_new_tokens=5),
    ]


def test_export_writes_a_language_models_pass_over_the_prompt(run):
    file = run("export lm --prompt heron --out exported").strip()
    ids = AutoTokenizer.from_pretrained("lm")("egret", return_tensors="pt").input_ids
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"input_ids": ids.numpy()})
    eager = AutoModelForCausalLM.from_pretrained("lm")(ids).logits
    assert logits == pytest.approx(eager.detach().numpy(), abs=1e-3)


def test_an_image_model_is_compiled_on_noise_of_the_given_size(run, reports):
    run("compile resnet --backend eager --strict --size 32x16 --batch 3 --work-dir builds")
    assert reports()["model"].builds == 1
    assert "3x3x16x32" in run("cache list --work-dir builds")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate lm --out texts", "needs a prompt"),
        ("generate lm --prompt ''", "the prompt is empty"),
        ("generate lm --prompt fox --out fox.png", "Cannot save texts as .png"),
        ("generate lm --prompt fox --steps 2", "takes no steps"),
        ("generate lm --prompt fox --new-tokens 126", "3 tokens and 126 new ones are more than"),
        ("generate lm-alone --prompt fox", "tokenizer"),
        ("generate resnet --out pictures", "generates nothing"),
        ("generate ddpm --beams 2 --out pictures", "takes no beams"),
        ("compile resnet --new-tokens 2", "takes no new_tokens"),
    ],
)
def test_a_mistake_gets_a_message(run, command, message):
    assert message in run(command, status=1).partition("accel: error: ")[2]
