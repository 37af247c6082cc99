import json
import shutil
from pathlib import Path

import diffusers
import onnxruntime
import pytest
import safetensors.torch
import torch

import accel
from accel.cli import main
from tests import models
from tests.contract import small
from tests.contract.pairs import TOLERANCE, VISIBLE, distance, draw, lora_weights, unet_inputs

STORED = Path(__file__).parent / "stored"
SMALL_EXAMPLE = {"input": torch.ones(40, 48)}


def run_onnx(file, **inputs):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert [each.name for each in session.get_inputs()] == list(inputs)
    results = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return {
        o.name: torch.from_numpy(r) for o, r in zip(session.get_outputs(), results, strict=True)
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A compiled pipeline with a LoRA, whose export must be of what it computes now."""
    pipe = accel.compile(models.stable_diffusion())
    pipe.load_lora_weights(lora_weights(models.unet(), "unet", ["to_v", "conv1"], seed=1))
    files = accel.export(pipe, tmp_path_factory.mktemp("onnx"))
    assert len(accel.report(pipe)) == len(files) == 4
    return accel.restore(pipe), files


@pytest.mark.parametrize(("batch", "size", "tokens"), [(1, (16, 16), 77), (3, (13, 22), 20)])
@torch.no_grad()
def test_onnxruntime_matches_eager_at_any_size(exported, batch, size, tokens):
    pipe, files = exported
    sample, timestep, text = unet_inputs(batch, size, tokens)
    inputs = dict(sample=sample, timestep=timestep.float(), encoder_hidden_states=text)
    result = run_onnx(files["unet"], **inputs)["output"]
    assert distance(result, pipe.unet(**inputs).sample) < 1e-4
    assert distance(result, models.unet()(**inputs).sample) > VISIBLE

    picture = run_onnx(files["vae.decoder"], sample=sample)["output"]
    assert distance(picture, pipe.vae.decoder(sample)) < 1e-4
    latents = run_onnx(files["vae.encoder"], sample=picture)["output"]
    assert distance(latents, pipe.vae.encoder(picture)) < 1e-4

    ids = torch.randint(2, 500, (batch, tokens), generator=torch.Generator().manual_seed(0))
    ids[:, -3] = 1
    expected = dict(pipe.text_encoder(ids))
    assert distance(run_onnx(files["text_encoder"], input_ids=ids), expected) < 1e-4


def test_axes_have_names(exported):
    sample = onnxruntime.InferenceSession(exported[1]["unet"]).get_inputs()[0]
    assert sample.shape == ["batch", 4, "height", "width"]


class Scaled(torch.nn.Module):
    def forward(self, x, extra, gain, mode):
        return x * gain + extra["bias"] if mode > 0 else x


def test_a_number_is_an_input_unless_the_code_branches_on_it(tmp_path):
    x = torch.ones(2, 3)
    example = dict(x=x, extra={"bias": x}, gain=2.0, mode=1)
    file = accel.export(Scaled(), tmp_path, example=example)["model"]
    inputs = {"x": x, "extra.bias": -x, "gain": torch.tensor(5.0, dtype=torch.float64)}
    assert torch.equal(run_onnx(file, **inputs)["output"], 4 * x)


def test_a_relax_export_builds_what_the_pipeline_then_finds(tmp_path, capsys, shared_work_dir):
    import tvm

    pipe, out, work = models.stable_diffusion(), tmp_path / "out", tmp_path / "work"
    pipe.save_pretrained(tmp_path / "pipe")
    assert main(["export", str(tmp_path / "pipe"), "--format", "relax", "--out", str(out)]) == 0
    assert str(out / "unet.relax.json") in capsys.readouterr().out
    module = tvm.ir.load_json((out / "unet.relax.json").read_text())
    parameters = safetensors.torch.load_file(out / "unet.safetensors")
    assert set(json.loads(module["main"].attrs["weights"])) == parameters.keys()
    assert torch.equal(parameters["conv_in.weight"], pipe.unet.conv_in.weight)

    kernels = Path(shared_work_dir, "cache", "kernels")
    if kernels.exists():  # Only to save time.
        shutil.copytree(kernels, work / "cache" / "kernels", ignore=shutil.ignore_patterns("*.*l"))
    for file in out.glob("*.safetensors"):
        file.unlink()
    assert main(["compile", str(out), "--work-dir", str(work)]) == 0
    assert "vae.encoder" in capsys.readouterr().out

    expected = draw(pipe)
    assert distance(draw(accel.compile(pipe, work_dir=work, strict=True)), expected) < TOLERANCE
    assert [record.builds for record in accel.report(pipe).values()] == [0] * 4


@pytest.mark.parametrize("folder", sorted(STORED.glob("relax-*")), ids=lambda path: path.name)
def test_exports_that_earlier_releases_wrote_still_build(folder, tmp_path):
    assert main(["compile", str(folder / "model.relax.json"), "--work-dir", str(tmp_path)]) == 0
    model = accel.compile(small.make(), work_dir=tmp_path, strict=True)
    assert distance(small.run(model), small.run(small.make())) < TOLERANCE
    assert accel.report(model)["model"].builds == 0


def test_each_shape_gets_a_module_and_calls_are_counted(tmp_path):
    examples = [dict(num_inference_steps=7), dict(num_inference_steps=3, batch_size=2)]
    accel.export(models.ddpm(diffusers.DDIMPipeline), tmp_path, "relax", example=examples)
    accel.export(small.make(), tmp_path, "relax", example=SMALL_EXAMPLE)
    index = json.loads((tmp_path / "relax-export.json").read_text())["components"]
    calls = [(call["module"], call["count"]) for call in index["unet"]["calls"]]
    assert calls == [("unet.relax.json", 7), ("unet.2.relax.json", 3)]
    assert "model" in index


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("model.relax.json", "{", "damaged or edited"),
        ("relax-export.json", "", "Cannot read"),
        ("relax-export.json", '{"version": 99, "components": {}}', "Upgrade accel"),
        ("relax-export.json", '{"version": 1, "components": {"model": {}}}', "Cannot read"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, capsys, file, contents, message):
    shutil.copytree(STORED / "relax-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(contents)
    assert main(["compile", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_bad_input_loses_nothing(tmp_path):
    model, earlier = small.make(), tmp_path / "model.onnx"
    earlier.write_text("kept")
    for path, arguments, message in [
        (tmp_path, dict(format="tflite"), "Unknown format 'tflite'.*onnx, relax"),
        (tmp_path, dict(), "Pass `example`"),
        (tmp_path, dict(example=[]), "list of examples is empty"),
        (earlier, dict(example=SMALL_EXAMPLE), "Cannot export into"),
    ]:
        with pytest.raises(accel.AccelError, match=message):
            accel.export(model, path, **arguments)
    model[0].register_forward_hook(lambda *call: None)
    with pytest.raises(accel.AccelError, match="forward hook"):
        accel.export(model, tmp_path, example=SMALL_EXAMPLE)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
    assert "forward" not in vars(model)


def test_a_language_model_exports_a_pass_with_no_cache(tmp_path):
    model, example = models.language_model(), {"input_ids": torch.tensor([[5, 6, 7]])}
    with pytest.raises(accel.AccelError, match="Leave num_beams out of `example`"):
        accel.export(model, tmp_path, "relax", example=example | {"num_beams": 2})
    assert list(accel.export(model, tmp_path, "relax", example=example)) == ["model"]
