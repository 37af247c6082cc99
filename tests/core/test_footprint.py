"""The guard covers the code that really ran, wherever it is installed, and in later processes."""

import importlib
import os
import subprocess
import sys
import types

import pytest
import torch
from diffusers.models import attention_dispatch

import accel
from accel.dispatch import lookup
from tests import models
from tests.core.programs import same_as_eager, script
from tests.models import Applying

HELPERS = """
import enum, functools, os, sys
import torch

GAIN, _PRIVATE, TABLE, NESTED = 1.0, 1.0, torch.ones(1), {"gains": [1.0]}

class Settings:
    gain = 1.0
    @classmethod
    def read(cls): return cls.gain

@functools.cache
def shared(): return Settings()

def finish(x, gain=1.0): return x * gain
def from_environment(name): return float(os.getenv("TEST_" + name, "1"))

@functools.singledispatch
def dispatched(x): return x

class Scaled:
    def __init__(self): self.gain = GAIN
    def __call__(self, x): return x * self.gain
REGISTRY = {"finish": finish}
"""
NET = """
import importlib, sys, torch
from . import helpers
from .helpers import Settings

class Net(torch.nn.Module):
    key = "GAIN"
    def forward(self, x):
        {}
"""


@pytest.fixture(params=["site-packages", "vendor"])
def install(request, tmp_path, monkeypatch):
    """Write a package whose model has one line of `forward`, and import it afresh."""
    package = tmp_path / request.param / "gains"
    package.mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        os.environ.pop("TEST_GAIN", None)
        for name in [name for name in sys.modules if name.partition(".")[0] == "gains"]:
            del sys.modules[name]

    def write(line, helpers=HELPERS):
        forget()
        for name, text in {"__init__": "", "helpers": helpers, "net": NET.format(line)}.items():
            (package / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module("gains.net")

    yield write
    forget()


@pytest.mark.parametrize(
    ("line", "edit"),
    [
        ("return x * helpers.GAIN", "GAIN = 3.0"),
        ("return x * helpers._PRIVATE", "_PRIVATE = 3.0"),
        ("return x * helpers.TABLE", "TABLE.data.fill_(3)"),
        ("return x * helpers.NESTED['gains'][0]", "NESTED['gains'][0] = 3.0"),
        ("return x * Settings.read()", "Settings.gain = 3.0"),
        ("return x * helpers.shared().gain", "shared().gain = 3.0"),
        ("return x * getattr(helpers, 'LATER', 1.0)", "LATER = 3.0"),
        ("return x * getattr(helpers, self.key)", "GAIN = 3.0"),
        ("it, key = helpers, self.key; return x * getattr(it, key, 1.0)", "GAIN = 3.0"),
        ("return x * getattr(sys.modules.get('gains.helpers'), self.key)", "GAIN = 3.0"),
        ("return x * getattr(helpers, self.key + '_2', 1.0)", "GAIN_2 = 3.0"),
        ("return x * globals().get(self.key, 1.0)", "sys.modules['gains.net'].GAIN = 3.0"),
        ("return x * getattr(helpers.finish, 'gain', 1)", "vars(finish).update({'gain': 3.0})"),
        ("return x * float('{0.gain}'.format(Settings))", "Settings.gain = 3.0"),
        ("text = '{0.gain}'; return x * float(text.format(Settings))", "Settings.gain = 3.0"),
        ("return x * vars(helpers)[self.key]", "GAIN = 3.0"),
        ("return x * sys.modules['gains.helpers'].GAIN", "GAIN = 3.0"),
        ("return x * importlib.import_module('gains.helpers').GAIN", "GAIN = 3.0"),
        ("from .helpers import GAIN; return x * GAIN", "GAIN = 3.0"),
        ("return x * helpers.from_environment('GAIN')", "os.environ['TEST_GAIN'] = '3'"),
        ("return helpers.Scaled()(x)", "GAIN = 3.0"),
        ("return helpers.finish(x)", "finish.__defaults__ = (3.0,)"),
        ("return helpers.finish(x)", "finish.__code__ = (lambda x, gain: x * 3).__code__"),
        ("return helpers.finish(x)", "finish = lambda x: x * 3"),
        ("return helpers.REGISTRY['finish'](x)", "REGISTRY['finish'] = lambda x: x * 3"),
        ("return helpers.dispatched(x * 1)", "dispatched.register(torch.Tensor, lambda x: x * 3)"),
        ("return x * abs(-1)", "sys.modules['gains.net'].abs = lambda n: 3"),
    ],
)
def test_a_change_to_what_a_call_read_reaches_the_next(install, line, edit):
    def program(prepare):
        net = install(line)
        model = prepare(net.Net())
        results = [model(torch.ones(1)) for _ in range(2)]
        exec(edit, vars(net.helpers))
        assert model(torch.ones(1)) == 3
        return results

    record = same_as_eager(program)
    assert record.refusals == 0 or "vars" in line or "self.key" in line


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        ("return helpers.finish(x)", "x * gain", "x * gain * 3"),
        ("return helpers.finish(x)", "gain=1.0", "gain=3.0"),
        ("return helpers.Scaled()(x)", "self.gain = GAIN", "self.gain = GAIN + 2"),
        ("return x * helpers.shared().gain", "    gain = 1.0", "    gain = 3.0"),
    ],
)
def test_an_upgrade_never_runs_the_old_graph(install, line, old, new):
    model = install(line).Net()
    path = sys.modules["gains.helpers"].__file__
    with open(path, "w") as file:  # While the old code is still loaded.
        file.write(HELPERS.replace(old, new))
    assert accel.compile(model, "eager", strict=True)(torch.ones(1)) == 1
    upgraded = install(line, HELPERS.replace(old, new)).Net()
    assert accel.compile(upgraded, "eager", strict=True)(torch.ones(1)) == 3


def test_a_change_to_what_no_line_that_ran_has_read_costs_no_trace(install, monkeypatch):
    net = install("return x * helpers.GAIN")
    model = accel.compile(net.Net(), "eager", strict=True)
    model(torch.ones(1))
    monkeypatch.delattr(lookup, "_traced")
    net.helpers._PRIVATE, net.unrelated = 3.0, iter([])
    assert model(torch.ones(1)) == 1


WARM_START = """
import sys, torch, accel
from accel.dispatch import lookup
from tests import models
from tests.contract.pairs import draw

if sys.argv[2] == "warm":
    del lookup._traced
draw(accel.compile(models.stable_diffusion(), "eager", strict=True, work_dir=sys.argv[1]))
writer = accel.compile(models.language_model(), "eager", strict=True, work_dir=sys.argv[1])
writer.generate(torch.arange(5, 9)[None], max_new_tokens=2)
"""


def test_another_process_finds_the_captures(tmp_path):
    for start in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", WARM_START, tmp_path, start], check=True)


def test_a_library_in_a_folder_of_any_name(tmp_path):
    """As after `pip install --target`, where nothing lies under site-packages."""
    (tmp_path / "vendor").symlink_to(os.path.dirname(os.path.dirname(torch.__file__)))
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path / "vendor")!r})
import accel, diffusers
from tests import models
from tests.contract.pairs import denoise
assert "site-packages" not in diffusers.__file__
denoise(accel.compile(models.unet(), "eager", strict=True))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@torch.no_grad()
def test_diffusers_attention_backend(monkeypatch):
    name = attention_dispatch.AttentionBackendName._NATIVE_EFFICIENT
    backends = attention_dispatch._AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, name, lambda query, key, value, **_: value * 9)

    def program(prepare):
        model = prepare(Applying(lambda x: attention_dispatch.dispatch_attention_fn(x, x, x)))
        x = torch.randn(1, 4, 2, 8)
        before = model(x)
        with attention_dispatch.attention_backend(name):
            within = model(x)
        return before, within, model(x)

    assert same_as_eager(program).refusals == 0


@pytest.mark.parametrize(
    ("ask", "switch"),
    [
        (lambda: torch.is_grad_enabled(), torch.enable_grad),
        (lambda: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
        (lambda: torch.backends.mkldnn.enabled, lambda: torch.backends.mkldnn.flags(False)),
    ],
)
def test_pytorchs_switches(ask, switch):
    def program(prepare):
        model = prepare(Applying(lambda x: x.relu() * (3 if ask() else 1)))
        results = [model(torch.ones(1))]
        with switch():
            results += [model(torch.zeros(1)), model(torch.ones(1))]
        return results

    same_as_eager(program)


@torch.no_grad()
def test_the_work_folder_holds_no_tensor_of_the_models(tmp_path):
    in_list, in_closure, in_array = (torch.randn(64) for _ in range(3))
    holder = types.SimpleNamespace(tensors=[in_list], array=in_array.numpy().copy())

    def function(x):
        return x * holder.tensors[0] + in_closure + torch.from_numpy(holder.array)

    model = accel.compile(Applying(function), "tvm", strict=True, work_dir=tmp_path)
    for _ in range(2):
        torch.testing.assert_close(model(torch.ones(64)), function(torch.ones(64)))
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        for tensor in (in_list, in_closure, in_array):
            assert tensor[:4].clone().numpy().tobytes() not in stored
        in_list.mul_(2), in_closure.neg_()
    assert accel.report(model)["model"].builds == 1


@torch.no_grad()
def test_hidden_states_at_a_second_length_after_the_check_has_installed_hooks():
    plain, model = models.clip(), accel.compile(models.clip(), "eager", strict=True)
    for ids in (torch.arange(9)[None], torch.arange(5)[None], torch.arange(9)[None]):
        states = [each(ids, output_hidden_states=True).hidden_states for each in (model, plain)]
        torch.testing.assert_close(*states)
    record = accel.report(model)["model"]
    assert (record.builds + record.cache_hits, record.compiled_calls) == (2, 3)


@torch.no_grad()
def test_an_inner_model_adds_to_the_hidden_states_that_an_outer_one_gathers(undivided):
    plain, model, ids = models.clip(), models.clip(), torch.arange(9)[None]
    accel.compile(model.encoder, "eager")
    model(ids)
    with pytest.warns(accel.FallbackWarning):
        states = model(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states, plain(ids, output_hidden_states=True).hidden_states)


@pytest.mark.parametrize(
    ("setup", "read", "edit"),
    [
        ("Mode = enum.Enum('Mode', 'A'); Mode.A.gain = 1", "Mode.A.gain", "Mode.A.gain = 3"),
        ("Mode = enum.Enum('Mode', {'A': [1]})", "Mode.A.value[0]", "Mode.A.value[0] = 3"),
        ("Mode = enum.Enum('Mode', {'A': (lambda: gain,)})", "Mode.A.value[0]()", "gain = 3"),
        ("it = type('Rate', (float,), {})(); it.gain = 1", "it.gain", "it.gain = 3"),
        ("it = type('Pair', (tuple,), {})(); it.gain = 1", "it.gain", "it.gain = 3"),
        ("it = type('Args', (), {})(); it.gain = 1", "it.gain", "it.__dict__ = {'gain': 3}"),
        ("unused = lambda: 0; unused.gain = 1", "unused.gain", "unused.gain = 3"),
        ("import builtins; builtins.GAIN = 1", "GAIN", "builtins.GAIN = 3"),
        ("", "1 + ('plugin' in sys.modules)", "sys.modules['plugin'] = enum"),
        ("", "float(os.environb.get(b'GAIN', 1))", "os.environ['GAIN'] = '3'"),
        ("it = logging.getLogger('it'); it.setLevel(30)", "it.isEnabledFor(10)", "it.setLevel(10)"),
    ],
)
def test_state_in_odd_places(setup, read, edit):
    record = script(f"""
        undo.callback(sys.modules.pop, "plugin", None), undo.callback(os.environ.pop, "GAIN", None)
        undo.callback(__builtins__.pop, "GAIN", None)
        {setup}
        def forward(self, x): return x * ({read})
        def edit(net): global gain; {edit}
    """)
    assert record.refusals == 0


@pytest.mark.parametrize(
    "read",
    [
        "gain is not dataclasses.MISSING",
        "dataclasses.is_dataclass(self) or [1].copy()[0]",  # `dataclasses` imports `copy` lazily.
        "len(pathlib.PurePath('/a/b').name)",
        "len(inspect.signature(scale).parameters)",
        "TABLE['gain']",
    ],
)
def test_what_newer_pythons_do_another_way(read):
    record = script(f"""
        import inspect, pathlib
        TABLE = __builtins__.get("frozendict", dict)(gain=2)
        def scale(x: torch.Tensor): pass
        def forward(self, x): return x * gain * ({read})
    """)
    assert record.refusals == 0


@pytest.mark.parametrize("decorator", ["torch.no_grad()", "torch.autocast('cpu', enabled=False)"])
def test_another_function_under_one_of_pytorchs_decorators(decorator):
    record = script(f"""
        def once(x): return x * 1
        finish = {decorator}(once)
        def forward(self, x): return finish(x)
        def edit(net): global finish; finish = {decorator}(lambda x: x * 3)
    """)
    assert record.refusals == 0


def test_a_class_attribute_in_a_pattern():
    record = script("""
        class Settings: level = 1.0
        def edit(net): Settings.level = 3.0
        def forward(self, x):
            match Settings():
                case Settings(level=found): return x * found
    """)
    assert record.refusals == 0


def test_an_optional_module_that_appears_on_the_path(tmp_path):
    (tmp_path / "optional_gain.py").write_text("gain = 3")
    record = script(f"""
        def edit(net):
            sys.path.append({str(tmp_path)!r})
            undo.callback(sys.path.pop), undo.callback(sys.modules.pop, "optional_gain", None)
        def forward(self, x):
            try: from optional_gain import gain
            except ImportError: gain = 1
            return x * gain
    """)
    assert record.refusals == 0


def test_choosing_an_attention_kernel():
    record = script("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                return nn.functional.scaled_dot_product_attention(x, x, x)
    """)
    assert record.refusals == 0
