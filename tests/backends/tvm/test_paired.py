"""The paired loop gives the same bits as the plain loop, and a stored measurement chooses one."""

import math
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accel_backends.tvm.cpu import loops
from accel_backends.tvm.cpu.hardware import Processor
from accel_backends.tvm.cpu.isa import PAIRED_ROWS
from accel_backends.tvm.tuned import TunedChoices
from torch import Tensor, nn
from torch.nn import functional

from tests.backends.tvm.harness import (
    TOLERANCE,
    BuildContext,
    Built,
    Harness,
    Lambda,
    StoredWeight,
    compiler_for,
    eager,
    error,
    side_by_side,
)
from tests.backends.tvm.test_targets import innermost_loops

PROCESSORS = ("haswell", "alderlake", "skylake-avx512", "cascadelake")
BuildWith = Callable[..., Built]


@pytest.fixture
def build_with(harness: Harness, monkeypatch: pytest.MonkeyPatch) -> BuildWith:
    def build(rows: int, processor: str | None, module: nn.Module, *inputs: Tensor) -> Built:
        monkeypatch.setattr(loops, "choose", lambda of, *_: replace(of.isa, paired_rows=rows))
        target = processor and f"llvm -mcpu={processor}"
        built = harness.build(module, *inputs, precision="auto", target=target)
        assert paired_rows(built) == ({rows} if rows else set())
        return built

    return build


def paired_rows(built: Built) -> set[int]:
    schedules = " ".join(step.attrs.get("schedule", "") for step in built.program.plan.steps)
    return set(map(int, re.findall(r"paired_rows (\d+)", schedules)))


def attend(x: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(x[0, :, :, :70], x[1], x[2])


def attend_masked(x: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(*x, is_causal=True)


def products() -> tuple[nn.Module, list[Tensor]]:
    """Sums of one word to many slices, with every remainder, and every count of rows left over."""
    pick = random.Random(0).randint
    widths = [1, 3, 7, 17, 33, 49, 191, 193, 255, 257, 385, 401, 577, 2 * pick(500, 900) + 1]
    layers: list[nn.Module] = [nn.Linear(width, 8 * pick(0, 20) + 5) for width in widths]
    shapes = [(6 + i + 12 * pick(0, 20), width) for i, width in enumerate(widths)]
    for channels in (19, 35, 51, 275):
        layers.append(nn.Conv2d(channels, 8 * pick(0, 10) + 5, 3, padding=1))
        shapes.append((pick(1, 2), channels, pick(1, 30), pick(1, 30)))
    for function, keys in (attend, 71), (attend, 193), (attend, 388), (attend_masked, 203):
        layers.append(Lambda(function))
        shapes.append((3, 1, 2, keys, 21))
    return side_by_side(layers), [torch.randn(shape) for shape in shapes]


def spike(values: Tensor, size: float) -> Tensor:
    """One of the first few channels of each row becomes about `size` times its norm."""
    values = values.clone()
    rows = values.movedim(1, -1) if values.dim() == 4 else values
    spikes = rows[..., :6]
    chosen = torch.randint(spikes.shape[-1], rows.shape[:-1])
    height = rows.norm(dim=-1) * size * (1 + 0.05 * torch.randn(chosen.shape))
    spikes.scatter_(-1, chosen[..., None], (height * torch.randn(chosen.shape).sign())[..., None])
    return values


def spoil(values: Tensor, value: float) -> Tensor:
    return values.masked_fill(torch.rand(values.shape) < 3 / values.numel(), value)


def changes() -> Iterator[tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]]:
    """What to do to the inputs, and to the weights."""
    for left, right in (0.3, 0.3), (0.55, 0.55), (0.6, 0.6), (0.7, 0.7), (3, 0), (0, 3), (99, 99):
        yield (lambda x, size=left: spike(x, size)), (lambda w, size=right: spike(w, size))
    yield torch.ones_like, torch.ones_like  # The largest sums.
    yield torch.ones_like, lambda w: -torch.ones_like(w)
    yield torch.sign, torch.sign
    yield torch.zeros_like, torch.clone
    yield (lambda x: x * 1e-30), (lambda w: w * 1e30)
    for value in (math.nan, -math.inf):
        yield (lambda x, value=value: spoil(x, value)), torch.clone


def assert_same(actual: list[Tensor], expected: list[Tensor]) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", PAIRED_ROWS)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_each_instruction_set(build_with: BuildWith, processor: str, rows: int) -> None:
    """Its paired loops have no spills. Where it can run, they give the same bits."""
    module, inputs = products()
    paired = build_with(rows, processor, module, *inputs)
    assembly = innermost_loops(paired.folder / "kernels.tar")
    steps = [loop for loop in assembly if sum("vpaddw" in i for i in loop) >= 4]
    assert len(steps) >= 8  # GEMM's and Winograd's tiles and tails, and each attention's products.
    assert not [i for loop in steps for i in loop if re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm", i)]
    if compiler_for(target=f"llvm -mcpu={processor}").missing_hardware:
        return
    plain = build_with(0, processor, module, *inputs)
    assert_same(paired(*inputs), plain(*inputs))
    assert max(map(error, paired(*inputs), eager(module, *inputs))) < TOLERANCE["auto"]
    assert not paired.moved
    weights = {name: weight.tensor for name, weight in plain.weights.items()}
    for version, (of_input, of_weight) in enumerate(changes(), 1):
        paired.weights = plain.weights = {
            name: StoredWeight(of_weight(weight) if weight.dim() > 1 else weight, version)
            for name, weight in weights.items()
        }
        changed = list(map(of_input, inputs))
        assert_same(paired.unmoved(*changed), plain.unmoved(*changed))


@pytest.mark.parametrize(("block", "key_block"), [(1, 6), (18, 30), (384, 384)])
def test_tuned_sizes_need_not_be_whole_paired_tiles(
    build_with: BuildWith, monkeypatch: pytest.MonkeyPatch, block: int, key_block: int
) -> None:
    def choose(_: TunedChoices, site: object) -> dict[str, object]:
        sizes = {"block": block, "strip": 64}
        choices = (
            {"kernel": "winograd", "scheme": "f4", **sizes},
            {"kernel": "gemm", **sizes},
            {"kernel": "attention", "key_block": key_block, "query_block": 128},
        )
        return next(filter(site.accepts, choices))

    monkeypatch.setattr(TunedChoices, "choose", choose)
    module, inputs = products()
    paired, plain = (build_with(rows, None, module, *inputs) for rows in (PAIRED_ROWS[0], 0))
    assert_same(paired.unmoved(*inputs), plain.unmoved(*inputs))
    assert max(map(error, paired.unmoved(*inputs), eager(module, *inputs))) < TOLERANCE["auto"]


def test_a_build_loads_and_moves_whichever_loop_is_chosen(
    build_with: BuildWith, monkeypatch: pytest.MonkeyPatch
) -> None:
    module, x = side_by_side([nn.Linear(99, 77), nn.Linear(99, 77)]), torch.randn(2, 30, 99)
    ahead = build_with(0, None, module, *x)
    monkeypatch.setattr(loops, "choose", lambda of, *_: replace(of.isa, paired_rows=4))
    compiler = compiler_for()
    key, loaded = (
        compiler.key,
        replace(ahead, executable=compiler.load(ahead.context, ahead.folder)),
    )
    assert_same(loaded(*x), ahead(*x))
    loaded.move({"part0": "fp32"})
    assert (paired_rows(loaded), compiler.key) == ({4}, key)
    assert torch.equal(loaded(*x)[1], ahead(*x)[1])


def test_each_loop_is_timed(harness: Harness) -> None:
    timings = loops.measure(Processor.of(None).isa)
    assert list(timings) == [0, *PAIRED_ROWS]
    best = [min(times) for times in timings.values()]
    assert 1e-5 < min(best) <= max(best) < 10 * min(best)


class Machine:
    """Stands in for the clock: each loop takes these times in turn."""

    def __init__(self, store: Path) -> None:
        self.context, self.measurements = BuildContext(None, store), 0

    def choose(self, timings: dict[int, list[float]], target: str | None = None) -> int:
        def measure(_: object) -> dict[int, list[float]]:
            self.measurements += 1
            return timings

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loops, "measure", measure)
            patch.setattr(loops, "_measured", {})  # As in a new process.
            return loops.choose(Processor.of(target), self.context, "code").paired_rows


@pytest.fixture
def machine(harness: Harness, tmp_path: Path) -> Machine:
    return Machine(tmp_path)


def steady(plain: float, four: float, three: float) -> dict[int, list[float]]:
    """One run in five is interrupted."""
    return {rows: [best] * 4 + [9.0] for rows, best in ((0, plain), (4, four), (3, three))}


@pytest.mark.parametrize(
    ("times", "rows"),
    [((1, 0.7, 0.69), 4), ((1, 0.8, 0.7), 3), ((1, 0.95, 0.93), 0), ((1, 1.3, 1.3), 0)],
)
def test_a_clear_winner_is_stored(machine: Machine, times: tuple[float, ...], rows: int) -> None:
    assert machine.choose(steady(*times)) == rows
    assert machine.choose(steady(1, 2, 0.1)) == rows
    assert machine.measurements == 1


def test_a_busy_machine_stores_nothing(machine: Machine) -> None:
    known = loops.KNOWN.get(Processor.of(None).records_name, 0)
    assert machine.choose({0: [1, 2, 2], 4: [1, 1, 1], 3: [0.5, 1, 1]}) == known
    assert machine.choose(steady(1, 1, 0.7)) == 3


def test_a_stored_choice_expires(machine: Machine, monkeypatch: pytest.MonkeyPatch) -> None:
    assert machine.choose(steady(1, 1, 1)) == 0
    later = time.time() + loops.KEPT_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert machine.choose(steady(1, 0.7, 0.7)) == 4


@pytest.mark.parametrize(("processor", "rows"), [("znver5", 4), ("haswell", 0), ("knl", 0)])
def test_another_processor_is_not_measured_here(
    machine: Machine, processor: str, rows: int
) -> None:
    if Processor.of(f"llvm -mcpu={processor}").is_here:
        assert machine.choose(steady(1, 1, 0.5), f"llvm -mcpu={processor}") == 3
    else:
        assert machine.choose(steady(1, 1, 0.5), f"llvm -mcpu={processor}") == rows
        assert machine.measurements == 0
