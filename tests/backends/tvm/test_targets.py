"""Targets, options, and the instruction sets that this processor may lack."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.tir import objects

from accel.errors import AccelError
from accel.protocol import Settings
from tests.backends.tvm.harness import NO_TEMPLATES, TOLERANCE, Harness, compiler_for, eager, error
from tests.backends.tvm.models import Block, picture


@pytest.mark.parametrize(
    ("target", "isa"),
    [
        ("llvm -mcpu=haswell", "avx2"),
        ("llvm -mcpu=alderlake", "avx-vnni"),
        ("llvm -mcpu=skylake-avx512 -num-cores=4", "avx512"),
        ("llvm -mcpu=cascadelake", "avx512-vnni"),
        ({"kind": "llvm", "mcpu": "znver5"}, "avx512-vnni"),
        ("llvm -mcpu=cascadelake -mattr=-avx512vnni", "avx512"),
        ("llvm -mcpu=sandybridge", None),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", None),
    ],
)
def test_a_target_picks_an_instruction_set(target: object, isa: str | None) -> None:
    assert compiler_for(target=target).key["isa"] == isa


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=native", {"kind": "llvm"}])
def test_a_bare_target_is_this_processor(target: object) -> None:
    compiler = compiler_for(target=target)
    assert (compiler.key, compiler.missing_hardware) == (compiler_for().key, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "abacus"}, "Unknown target 'abacus'. Pass None"),
        ({"target": ""}, "Unknown target ''. Pass None"),
        ({"target": 7}, "Unknown target 7. Pass None"),
        ({"target": {"mcpu": "haswell"}}, "Unknown target .* Pass None"),
        ({"target": "llvm -mcpu=pentium9"}, "Unknown processor 'pentium9'.*Choose one of.*haswell"),
        ({"target": "llvm -colour=red"}, "rejects target.*colour.*Pass None"),
        ({"target": {"kind": "llvm", "colour": "red"}}, "rejects target.*colour.*Pass None"),
        ({"target": "llvm -mtriple=abacus"}, "architecture 'abacus'.*one of: x86_64"),
        ({"target": "metal"}, "only for CPUs.*Pass None"),
        ({"colour": "red"}, "Unknown option 'colour'.*knows: dump_ir"),
        ({"dump_ir": True}, '"dump_ir" takes the path of a folder'),
    ],
)
def test_bad_settings_name_the_cause_and_the_remedy(settings: dict, message: str) -> None:
    with pytest.raises(AccelError, match=message):
        compiler_for(**settings)


def test_a_model_on_another_device_is_refused() -> None:
    with pytest.raises(AccelError, match=r"is on meta. Move it"):
        TvmBackend().compiler(Settings(None, torch.device("meta"), "auto", {}))


def test_a_dump_folder_that_cannot_be_written(any_harness: Harness, tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    compiler = compiler_for(dump_ir=tmp_path / "file" / "ir")
    with pytest.raises(AccelError, match=r"Cannot write the IR.*a folder that you can write to"):
        any_harness.build(torch.nn.ReLU(), torch.randn(3), compiler=compiler)


def test_without_templates_pytorch_computes_everything(any_harness: Harness) -> None:
    built = any_harness.check(Block(), picture(), target=NO_TEMPLATES)
    assert built.program.library_share == 1
    assert [path.name for path in built.folder.iterdir()] == ["plan.json"]


def test_the_other_vector_width(harness: Harness, other_width: int, precision: str) -> None:
    built = harness.check(Block(), picture(), precision=precision)
    assert built.program.library_share == 0
    assert {packing["shape"][0] for packing in built.packings} >= {-(-70 // other_width)}
    assert all(packing["shape"][2] % other_width == 0 for packing in built.packings)


def innermost_loops(library: Path) -> list[list[str]]:
    """The instructions of each loop that has no branch inside."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["objdump", "--disassemble", "--no-show-raw-insn"]
        for number, code in enumerate(objects.read(library)):
            command.append(str(path := Path(folder, f"{number}.o")))
            path.write_bytes(code)
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loops, run = [], []
    for address, instruction in re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
        run.append((address, instruction))
        if instruction.startswith("j"):
            addresses, goal = [at for at, _ in run], instruction.split()[1]
            if goal in addresses:
                loops.append([text for _, text in run[addresses.index(goal) :]])
            run = []
    return loops


@pytest.mark.parametrize(
    ("processor", "dot", "register"),
    [
        ("haswell", "vpmaddwd", "ymm"),
        ("alderlake", "vpdpwssd", "ymm"),
        ("skylake-avx512", "vpmaddwd", "zmm"),
        ("cascadelake", "vpdpwssd", "zmm"),
    ],
)
def test_each_instruction_set(harness: Harness, processor: str, dot: str, register: str) -> None:
    """Its products use its dot product and keep their sums in registers. It runs where it can."""
    compiler, module, x = compiler_for(target=f"llvm -mcpu={processor}"), Block(), picture()
    built = harness.build(module, x, compiler=compiler)
    loops = innermost_loops(built.folder / "kernels.tar")
    products = [loop for loop in loops if any("vpmaddwd" in i or "vpdpwssd" in i for i in loop)]
    assert len(products) >= built.steps.count("Gemm") + built.steps.count("Winograd")
    for loop in products:
        assert all(dot in i and register in i for i in loop if re.search("vpmaddwd|vpdpwssd", i))
        assert not [i for i in loop if re.search(r"[yz]mm\d+,.*\(%r[sb]p\)$", i)]
    if compiler.missing_hardware:
        assert "avx" in compiler.missing_hardware
    else:
        assert error(built(x)[0], eager(module, x)[0]) < TOLERANCE["auto"]
