"""An export replaces what an earlier one wrote, and nothing else."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from torch.onnx._internal.exporter import _onnx_program

import accel
from tests import models
from tests.contract import small

STORED = Path(__file__).parent / "stored" / "relax-1"
NAMES = {
    "onnx": ["model.onnx", "model.onnx.data"],
    "relax": ["model.relax.json", "model.2.relax.json", "model.safetensors", "relax-export.json"],
}
FILES = [(format, name) for format, names in NAMES.items() for name in names]


@pytest.fixture(autouse=True)
def external_data(monkeypatch):
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 0)


def tuned():
    model = small.make()
    model[0].weight.data += 1
    return model


def export(folder, format, model=None, rows=(40, 7), **settings):
    example = [{"input": torch.ones(count, 48)} for count in rows]
    accel.export(model or small.make(), folder, format, example=example, **settings)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refuses(folder, format, name):
    before = contents(folder)
    with pytest.raises(accel.AccelError, match=f"{name} exists.*overwrite=True"):
        export(folder, format, tuned())
    return contents(folder) == before


def replaces(folder, format):
    export(folder, format, tuned())
    if format == "relax":
        weight = safetensors.torch.load_file(folder / "model.safetensors")["0.weight"]
    else:
        weights = map(
            onnx.numpy_helper.to_array, onnx.load(folder / "model.onnx").graph.initializer
        )
        weight = torch.tensor(next(weights))
    return weight.mean() > 0.9


@pytest.mark.parametrize(("format", "name"), FILES)
def test_another_file_is_replaced_only_on_request(tmp_path, format, name):
    (tmp_path / name).write_bytes(b"the only copy")
    assert refuses(tmp_path, format, name)
    export(tmp_path, format, overwrite=True)
    assert replaces(tmp_path, format) and contents(tmp_path).keys() == set(NAMES[format])


@pytest.mark.parametrize(("format", "name"), FILES)
def test_a_file_that_was_changed_since_is_not_ours(tmp_path, format, name):
    export(tmp_path, format)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert refuses(tmp_path, format, name)


@pytest.mark.parametrize(
    ("format", "name"), [("onnx", "model.onnx"), ("relax", "model.safetensors")]
)
def test_the_refusal_comes_before_the_model_is_traced(tmp_path, format, name):
    (tmp_path / name).write_bytes(b"the only copy")
    with pytest.raises(accel.AccelError, match=f"{name} exists"):
        export(tmp_path, format, models.Applying(lambda input: 1 / 0))


@pytest.mark.parametrize("format", NAMES)
def test_modes_and_links_stay(tmp_path, format):
    export(out := tmp_path / "out", format)
    for name in NAMES[format]:
        (out / name).rename(tmp_path / name).chmod(0o640)
        (out / name).symlink_to(tmp_path / name)
    export(out, format, tuned())
    assert all((out / name).is_symlink() for name in NAMES[format])
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in NAMES[format]} == {0o640}
    assert (tmp_path / NAMES[format][-1]).stat().st_mtime > (out / name).lstat().st_mtime


@pytest.mark.parametrize("format", NAMES)
def test_a_smaller_export_leaves_nothing_in_the_way_of_a_larger_one(tmp_path, format, monkeypatch):
    export(tmp_path, format)
    with monkeypatch.context() as patch:
        patch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 2**30)
        export(tmp_path, format, rows=[40])
    assert NAMES[format][1] not in contents(tmp_path)
    assert replaces(tmp_path, format)


def edit(file, change):
    model = onnx.load(file, load_external_data=False)
    change(model)
    onnx.save(model, file)


def test_an_onnx_model_that_a_tool_has_edited_is_not_ours(tmp_path):
    export(tmp_path, "onnx")
    edit(tmp_path / "model.onnx", lambda model: setattr(model.graph.node[1], "op_type", "Relu"))
    assert refuses(tmp_path, "onnx", "model.onnx")


def test_pytorchs_own_export_is_not_ours(tmp_path):
    torch.onnx.export(small.make(), (torch.ones(40, 48),), tmp_path / "model.onnx")
    assert refuses(tmp_path, "onnx", "model.onnx")


def test_onnx_files_without_hashes(tmp_path):
    export(tmp_path, "onnx")
    edit(tmp_path / "model.onnx", lambda model: model.ClearField("metadata_props"))
    data = tmp_path / "model.onnx.data"
    written = data.stat().st_mtime
    os.utime(data, (written + 3600,) * 2)
    assert refuses(tmp_path, "onnx", data.name)
    os.utime(data, (written,) * 2)
    assert replaces(tmp_path, "onnx")


@pytest.fixture
def without_hashes(tmp_path):
    for second, name in enumerate(["model.relax.json", "model.safetensors", "relax-export.json"]):
        os.utime(shutil.copyfile(STORED / name, tmp_path / name), (1000 + second,) * 2)
    return tmp_path


def test_parameters_without_a_hash_are_ours(without_hashes):
    assert replaces(without_hashes, "relax")


def test_a_copy_of_them_is_ours_if_the_model_has_the_same(without_hashes):
    (without_hashes / "model.safetensors").touch()
    assert refuses(without_hashes, "relax", "model.safetensors")
    export(without_hashes, "relax")
    assert replaces(without_hashes, "relax")


@pytest.mark.parametrize("later_export", [False, True])
def test_a_checkpoint_with_the_same_names_in_their_place_is_not(without_hashes, later_export):
    weights = {name: weight * 2 for name, weight in small.make().state_dict().items()}
    safetensors.torch.save_file(weights, without_hashes / "model.safetensors")
    if later_export:
        accel.export(models.ddpm(), without_hashes, "relax", example={"num_inference_steps": 1})
    assert refuses(without_hashes, "relax", "model.safetensors")
