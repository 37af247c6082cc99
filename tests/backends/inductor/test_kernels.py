import os
import subprocess
import sys

import pytest
import torch
from accel_backends.inductor import gpu, native, onednn
from torch import nn
from torch._inductor import config
from torch.nn import functional

import accel
from accel import machine
from accel.store import Store
from tests.backends.shared.harness import Compiled, Net, exact, noise

WARM_START = """
import sys, torch, accel
from torch import nn

model = nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU()).eval().requires_grad_(False)
accel.compile(model, "inductor", strict=True, work_dir=sys.argv[1])(torch.ones(3, 24))
print(accel.report(model)["model"].cache_hits, "torch._inductor.compile_fx" in sys.modules)
"""


def blocks(count):
    def layers():
        parts = [(nn.Linear(24, 24), nn.LayerNorm(24), nn.GELU()) for _ in range(count)]
        return {"blocks": nn.Sequential(*(layer for part in parts for layer in part))}

    return Net(lambda net, x: net.blocks(x), layers)


def test_a_store_from_nothing(tmp_path, monkeypatch):
    """One test, since precompiling the headers for a new store takes seconds."""
    commands, run = [], native._run
    monkeypatch.setattr(native, "_run", lambda *given: (commands.append(given), run(*given)))
    environment, settings = dict(os.environ), config.get_config_copy()

    def build(count, **options):
        compiled = Compiled("inductor", blocks(count), work_dir=tmp_path, options=options)
        assert compiled.error(noise(3, 24)) < 1e-2
        assert (compiled.record.builds, compiled.count(r"piece_\w+")) == (1, count)
        return compiled

    def kinds():
        return [entry.kind for entry in Store(tmp_path).entries()]

    running = build(3, dtype="fp32")
    assert (len(commands), kinds().count("headers"), kinds().count("kernels")) == (2, 1, 1)
    build(2, dtype="fp32")  # Another model of the same blocks.
    assert len(commands) == 2

    for library in tmp_path.rglob("*.so"):
        library.write_bytes(b"")
    build(3, dtype="fp32")
    assert len(commands) == 3
    assert running.error(noise(3, 24)) < 1e-5

    build(1, dtype="fp32", tuning_set=True)  # In bf16, the input's cast is one more piece.
    assert kinds().count("headers") == 1
    assert config.get_config_copy() == settings
    assert {os.environ.get(name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")} <= {
        None,
        environment.get("TORCHINDUCTOR_CACHE_DIR"),
    }

    model = blocks(1).blocks.requires_grad_(False)
    accel.compile(model, "inductor", strict=True, work_dir=tmp_path)(torch.ones(3, 24))
    output = subprocess.check_output([sys.executable, "-c", WARM_START, tmp_path], text=True)
    assert output.split() == ["1", "False"]

    Store(tmp_path).prune(0)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_kernel_follows_the_number_of_threads():
    compiled = exact("inductor", Net(lambda net, x: x / x.square().sum()), noise(300, 300))
    threads = torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert compiled.error(noise(300, 300)) < 1e-5
    finally:
        torch.set_num_threads(threads)


def test_an_integer_division_by_zero_raises_as_in_eager():
    fast = accel.compile(Net(lambda net, a, b: (a + 1) // b % b), "inductor")
    assert fast(torch.tensor([8]), torch.tensor([2])) == 0
    assert accel.report(fast)["model"].compiled_calls == 1
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        fast(torch.tensor([8]), torch.tensor([0]))


def test_whole_division_of_floats_rounds_as_in_eager():
    def divide(net, x):
        return x // 0.1, x % 0.1, torch.div(x, 0.1, rounding_mode="floor")

    assert exact("inductor", Net(divide), noise(32)).error(torch.arange(32.0)) == 0


def test_a_piece_follows_the_default_dtype():
    net = Net(lambda net, x: (x + 1) / 3)
    exact("inductor", net, torch.arange(4))
    try:
        torch.set_default_dtype(torch.float64)
        assert exact("inductor", net, torch.arange(4)).result.dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_processor_with_other_instructions_has_its_own_build(monkeypatch):
    net, here = Net(lambda net, x: x.T), machine.instructions()
    first = exact("inductor", net, noise(2, 3)).record.artifacts
    monkeypatch.setattr(machine, "instructions", lambda: [*here, "another"])
    assert exact("inductor", net, noise(2, 3)).record.artifacts != first


def test_several_tuned_products_in_one_build():
    net = Net(lambda net, a, b: (a @ b).relu() @ b[:, :, :16])
    exact("inductor", net, noise(2, 32, 32), noise(2, 32, 32, seed=1), mode="max-autotune")


def test_a_failing_compiler_is_named(monkeypatch):
    run = native._run
    monkeypatch.setattr(native, "_run", lambda words, *files: run([*words, "-fnonsense"], *files))
    fast = accel.compile(Net(lambda net, x: x.sinh() * 7), "inductor")
    with pytest.warns(accel.FallbackWarning, match=r"\+\+ failed.*-fnonsense"):
        assert torch.equal(fast(noise(3)), noise(3).sinh() * 7)


@pytest.mark.parametrize("options", [{"tuning_set": True}, {"mode": "max-autotune"}], ids=str)
def test_products_that_inductor_is_given_as_on_a_gpu(monkeypatch, options):
    def layers():
        return {"conv": nn.Conv2d(8, 12, 1), "linear": nn.Linear(6, 10)}

    monkeypatch.setattr(onednn, "lower", lambda graph: None)
    net = Net(lambda net, x: functional.gelu(net.linear(net.conv(x).tanh())), layers)
    compiled = exact("inductor", net, noise(1, 8, 6, 6), **options)
    code = "".join(path.read_text() for path in compiled.record.artifacts[0].glob("piece_*.py"))
    assert "extern_kernels.convolution" not in code  # Either makes a 1x1 one a matrix product.
    assert compiled.count("aten_linear_default") == ("mode" not in options)


def test_convolutions_without_tf32_are_the_same(monkeypatch):
    monkeypatch.setattr(onednn, "lower", gpu.without_tf32)
    net = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ConvTranspose2d(6, 4, 3, 2, 1, 1))
    assert exact("inductor", net.eval(), noise(1, 4, 7, 9)).count("aten__convolution_default") == 2


def test_tritons_cache_is_found_in_another_folder(tmp_path):
    archive = tmp_path / "piece.zip"
    with gpu.unpacked(archive, tmp_path) as cache:
        (cache / "__grp__kernel.json").write_text(f"{cache}/kernel.cubin")
        gpu.pack(cache, archive)
    with gpu.unpacked(archive, tmp_path) as cache:
        assert (cache / "__grp__kernel.json").read_text() == f"{cache}/kernel.cubin"
