import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import accel
from accel.dispatch import budgets, lookup, race, region_layers, region_runner
from accel.model import swap
from accel.support import memory
from tests.contract.pairs import distance

pytestmark = pytest.mark.regions


class Stack(nn.Module):
    """It counts its calls, so it cannot be compiled whole."""

    def __init__(self, depth=3, width=16):
        super().__init__()
        self.calls = 0
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
            for _ in range(depth)
        )

    def forward(self, x):
        self.calls += 1
        for block in self.blocks:
            x = x + block(x)
        return x


class After(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.calls, self.then, self.dense = 0, then, nn.Linear(256, 256, bias=False)

    def forward(self, x):
        self.calls += 1
        return self.then(self, self.dense(x))


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def twins(model, backend="eager", **settings):
    return copy.deepcopy(model), accel.compile(model, backend, **settings)


def record(model):
    return accel.report(model)["model"]


def test_equal_blocks_are_traced_and_built_once_and_keep_their_own_weights(monkeypatch, tmp_path):
    traced, trace = [], lookup._traced
    monkeypatch.setattr(lookup, "_traced", lambda x: traced.append(x.name) or trace(x))
    plain, fast = twins(Stack(6), strict=True, work_dir=tmp_path)
    for _ in range(3):
        x = torch.randn(4, 16)
        torch.testing.assert_close(fast(x), plain(x))
    assert traced == ["model", "model.blocks.0"]
    assert (record(fast).builds, record(fast).compiled_calls, fast.calls) == (1, 3, 3)
    assert record(fast).regions == [f"blocks.{number}" for number in range(6)]
    assert "model ran in 6 regions: a call sets the attribute" in repr(accel.report(fast))
    for model in (plain, fast):
        model.blocks[4][0].weight.data.neg_()
    torch.testing.assert_close(fast(x), plain(x))


def test_a_layer_is_plain_outside_its_component_in_copies_and_after_restore():
    plain, fast = twins(Stack())
    fast(x := torch.randn(4, 16))
    assert torch.equal(fast.blocks[0](x), plain.blocks[0](x))
    assert record(fast).compiled_calls == 1
    assert b"accel" not in pickle.dumps(fast)
    duplicate = copy.deepcopy(fast)
    duplicate.blocks[0][0].bias.data += 1
    assert not torch.equal(duplicate(x), fast(x))
    assert record(duplicate).regions == record(fast).regions
    accel.restore(fast)
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


def test_threads_share_the_regions():
    plain, fast = twins(Stack(), strict=True)
    inputs = list(torch.randn(8, 4, 16))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(fast), inputs))
    torch.testing.assert_close(results, list(map(plain, inputs)))


def test_a_call_whose_products_are_mostly_between_regions_is_eager():
    model = accel.compile(After(lambda self, y: y @ y.T @ y @ y.T), "eager")
    with pytest.warns(accel.FallbackWarning, match="sets the attribute"):
        model(torch.randn(256, 256))
    assert (record(model).compiled_calls, record(model).eager_calls) == (0, 1)


def test_the_library_share_counts_what_runs_between_regions():
    model = accel.compile(After(lambda self, y: y @ y.T), "tvm", strict=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(torch.randn(64, 256))
        assert record(model).library_share == pytest.approx(64 / (64 + 256))


def test_whole_numbers_and_a_small_spread_survive_the_end_of_a_region():
    counting = After(lambda self, y: y.long())
    counting.dense.weight.copy_(torch.randint(-3, 4, (256, 256)))
    plain, fast = twins(counting, "tvm", strict=True)
    fast(torch.rand(64, 256) * 4)
    x = torch.randint(0, 5, (64, 256)).float()
    assert torch.equal(fast(x), plain(x))

    centring = After(lambda self, y: y - y.mean())
    centring.dense.weight.mul_(0.01).add_(1 / 256)
    plain, fast = twins(centring, "tvm", strict=True)
    x = 30 + torch.randn(64, 256)
    assert distance(fast(x), plain(x)) < 1e-2


def test_sizes_that_keep_changing_do_not_keep_building(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "FREE_SHAPES", 2)
    model = After(lambda self, y: y)
    model.dense = nn.Linear(1, 4)
    plain, fast = twins(nn.Sequential(Selecting(model)), work_dir=tmp_path)
    with pytest.warns(accel.FallbackWarning):
        for count in range(1, 7):
            x = (torch.arange(8) < count).float()
            torch.testing.assert_close(fast(x), plain(x))
    assert record(fast).builds == 2
    monkeypatch.setattr(budgets, "BUILD_SECONDS", 1e-9)
    for _ in range(2):
        fast(torch.ones(8))
    assert record(fast).builds == 3


class Selecting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x[x > 0][:, None])


def test_the_automatic_choice_builds_no_tiny_region(tmp_path):
    model = accel.compile(Stack(), work_dir=tmp_path)
    with pytest.warns(accel.FallbackWarning):
        model(torch.randn(4, 16))
    assert (record(model).builds, record(model).regions) == (0, [])


def test_weights_that_are_cast_for_each_call_get_no_packed_copy():
    model = Stack().half()
    for block in model.blocks:
        block.register_forward_pre_hook(lambda block, _: block.float() and None)
        block.register_forward_hook(lambda block, *_: block.half() and None)
    plain, fast = twins(model)
    with pytest.warns(accel.FallbackWarning):
        assert torch.equal(fast(x := torch.randn(4, 16)), plain(x))
    assert "moved or cast" in record(fast).divided["blocks.1"]


def test_regions_are_not_tried_where_their_packed_weights_would_not_fit(monkeypatch):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 6 * 16 * 16)
    model = accel.compile(Stack(), "eager")
    with pytest.warns(accel.FallbackWarning):
        model(torch.randn(4, 16))
    assert not record(model).regions


def test_tvms_regions_do_without_copies_that_would_not_fit(monkeypatch):
    plain, fast = twins(Stack(), "tvm", strict=True)
    monkeypatch.setattr("accel_backends.tvm.cpu.runtime.streaming.ALWAYS_KEPT_BYTES", 0)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 6 * 16 * 16)
    monkeypatch.setattr("accel.dispatch.admission._require", lambda *_: None)
    assert distance(fast(x := torch.randn(40, 16)), plain(x)) < 1e-2
    assert len(builds := builds_of_regions(fast)) == 3
    assert all(build.executable.program._streams.buffers for build in builds)


def builds_of_regions(model):
    regions = swap.handler_of(model)._regions._regions.values()
    return [build for region in regions for build in region._builds._builds.values()]


def test_equal_regions_share_their_working_memory():
    plain, fast = twins(Stack(), "tvm", strict=True)
    assert distance(fast(x := torch.randn(40, 16)), plain(x)) < 1e-2
    assert len(builds := builds_of_regions(fast)) == 3
    assert len({build.executable.program._places.arena for build in builds}) == 1


def test_an_example_does_not_run_the_python_of_a_bare_module():
    model = accel.compile(Stack(), "eager", example={"x": torch.randn(4, 16)}, strict=True)
    assert model.calls == 0


def test_strict_builds_every_size(monkeypatch):
    monkeypatch.setattr(budgets, "FREE_SHAPES", 1)
    plain, fast = twins(Stack(1), strict=True)
    for rows in (2, 3):
        torch.testing.assert_close(fast(x := torch.randn(rows, 16)), plain(x))


def test_a_call_that_is_eager_for_a_new_reason_is_soon_counted(monkeypatch):
    monkeypatch.setattr(budgets, "FREE_SHAPES", 1)
    model = After(lambda self, y: self.other(self.x))
    model.other = nn.Linear(256, 256)
    model.x, x = torch.randn(1, 256), torch.randn(1, 256)
    accel.compile(model, "eager")
    for _ in range(8):
        model(x)
    with pytest.warns(accel.FallbackWarning):
        for _ in range(2):
            model(x.expand(9, -1))
    assert (record(model).regions, record(model).eager_calls) == (["other"], 1)


def test_nested_tensors_reach_a_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    plain, fast = twins(nn.TransformerEncoder(layer, 2).eval())
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.warns(accel.FallbackWarning, match="drops padded tokens"):
        result = fast(x, src_key_padding_mask=padding)
    torch.testing.assert_close(result, plain(x, src_key_padding_mask=padding))


def test_a_layer_that_is_parametrised_later_can_be_copied():
    plain, fast = twins(Stack(1))
    fast(x := torch.randn(4, 16))
    nn.utils.parametrizations.weight_norm(fast.blocks[0][0])
    duplicate = copy.deepcopy(fast)
    fast.blocks[0][0].bias += 1
    torch.testing.assert_close(duplicate(x), plain(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.gain = nn.Linear(16, 16), 1

    def forward(self, x):
        return self.dense(x) * self.gain


def scaled_stack(depth):
    model = Stack(0)
    model.blocks.extend(Scaled() for _ in range(depth))
    return model


def test_torch_compile_traces_equal_blocks_once():
    plain, fast = twins(scaled_stack(10))
    fast(x := torch.randn(4, 16))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in fast.blocks:
        block.compile(backend=backend, fullgraph=True)
    with pytest.warns(accel.FallbackWarning):
        torch.testing.assert_close(fast(x), plain(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_block_that_changes_with_each_call_leaves_the_work_to_its_layers(kind):
    plain, fast = twins(scaled_stack(1))
    x, whole = torch.randn(4, 16), 0
    for step in range(budgets.FREE_CHANGES + 3):
        plain.blocks[0].gain = fast.blocks[0].gain = kind(step + 2)
        torch.testing.assert_close(fast(x), plain(x))
        whole += record(fast).regions == ["blocks.0"]
    assert whole == budgets.FREE_CHANGES + 1
    assert record(fast).regions == ["blocks.0.dense"]


def test_a_hook_that_comes_and_goes_does_not_keep_reloading_builds():
    model, x, loads = accel.compile(nn.Sequential(*Stack().blocks), "eager"), torch.randn(4, 16), []
    for _ in range(5):
        with model[1][0].register_forward_hook(lambda *_: None):
            model(x)
        model(x)
        loads.append(record(model).builds + record(model).cache_hits)
    assert loads[1] == loads[-1]
    for _ in range(8):
        model(x)
    assert not swap.handler_of(model)._regions._regions


def test_counting_in_overlapping_threads_leaves_no_torch_mode():
    model, x = accel.compile(Stack(1), "eager"), torch.randn(4, 16)
    first_began, second_began = threading.Event(), threading.Event()

    def overlap(*_):
        if threading.current_thread() is threading.main_thread():
            second_began.set()
            first.result(60)
        else:
            first_began.set()
            second_began.wait(60)

    model.blocks[0].register_forward_hook(overlap)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(torch.no_grad()(model), x)
        first_began.wait(60)
        model(x)
    assert not is_in_torch_dispatch_mode()


def test_layers_with_nothing_to_gain_are_not_tried_on_every_call(monkeypatch):
    model, x, tried = accel.compile(Stack()), torch.randn(4, 16), []
    for block in model.blocks:
        block[1].register_forward_hook(lambda *_: None)
    with pytest.warns(accel.FallbackWarning):
        model(x)
    attempt = region_runner.RegionRunner.attempt
    monkeypatch.setattr(
        region_runner.RegionRunner, "attempt", lambda *x: tried.append(1) or attempt(*x)
    )
    for _ in range(region_layers.RETRY_CALLS):
        model(x)
    assert len(tried) == len(model.blocks)


class Caching(Stack):
    def forward(self, x):
        if self.calls % 2:
            self.calls += 1
            return x
        return super().forward(x)


def test_a_layer_that_skips_its_work_on_some_calls_keeps_its_regions(monkeypatch):
    monkeypatch.setattr(region_runner, "LEAST_FLOPS", 0)
    monkeypatch.setattr(race, "MARGIN_SECONDS", 60)
    model, x = accel.compile(nn.Sequential(Caching(1), nn.Linear(16, 16))), torch.randn(4, 16)
    for _ in range(3):
        model(x)
    assert record(model).regions == ["0.blocks.0", "1"]
