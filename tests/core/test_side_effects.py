"""Tracing and checking are never a second call for any state, and no effect of a call is lost."""

import contextlib
import logging
import os
import queue
import random
import sys
from textwrap import indent

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from accel.dispatch import lookup
from tests.core.programs import outcome, same_as_eager, script
from tests.models import Applying

# Each has one statement of a `forward`, over the state that `SETUP` makes.
SETUP = """
import collections, contextvars, functools, io, itertools, os, random, threading, types
import numpy as np, torch

count, lazy, log, table, seen = 0, None, [], {}, set()
array, total, gain = np.zeros(2), torch.zeros(()), 1.0
ticks, stream, recent = itertools.count(), io.StringIO(), collections.deque(maxlen=2)
local, variable = threading.local(), contextvars.ContextVar("variable", default=0)
settings = types.ModuleType("settings")
settings.calls, local.calls = 0, 0

class Slotted:
    __slots__ = ("calls",)
slotted = Slotted()
slotted.calls = 0

def make_counter():
    calls = 0
    def counter(step):
        nonlocal calls
        calls += step
        return calls
    return counter
counter = make_counter()

def helper(kept=[]):
    kept.append(1)
    return len(kept)

@functools.lru_cache
def ramp(size):
    return torch.arange(float(size))

@functools.cache
def tally():
    return [0]

class Net(torch.nn.Module):
    calls = 0
    def __init__(self):
        super().__init__()
        self.dense, self.steps, self.notes = torch.nn.Linear(4, 4), 0, {"total": torch.zeros(())}
        self.register_buffer("mean", torch.zeros(4))
    def forward(self, x, given):
        global count, lazy
        y = self.dense(x)
BODY
        return y

def state(net):
    return [
        count, lazy, log, table, sorted(seen), array.copy(), total, next(ticks), stream.getvalue(),
        list(recent), local.calls, variable.get(), settings.calls, slotted.calls, counter(0),
        helper(), tally(), Net.calls, net.steps, net.notes, net.mean, ramp(4),
    ]
"""
PURE = [
    "y = y * gain",
    "y = y + ramp(4)",
    "y = y + total + self.notes['total'] + self.mean.data",
    "y = y * (count + len(log) + variable.get() + local.calls + slotted.calls + 1)",
    "y = y + torch.tensor(array[0], dtype=y.dtype)",
    "y = y * (tally()[0] + Net.calls + settings.calls + counter(0) + 1)",
    "given.append(y * 2)",
    "y = y + given.pop() if given else y",
    "seen.add(len(x))",
]
IMPURE = [
    "count += 1",
    "log.append(y.sum())",
    "lazy = y + 1 if lazy is None else lazy; y = y + lazy",
    "y = y + table.setdefault('first', y)",
    "array[0] += 1",
    "total.add_(1); array[0] += 1",  # Only a trace that has yet to find `total` gets past it.
    "total.add_(1)",
    "total.data += y.sum()",
    "y = y + next(ticks)",
    "stream.write('called')",
    "import random; y = y + sum(map(random.getrandbits, [2]))",
    "try: y = y + next(ticks)\nfinally: count += 1",
    "try: print(file=stream)\nfinally: print(file=stream)",
    "print('called', file=stream)",
    "recent.append(len(x))",
    "local.calls += 1",
    "variable.set(variable.get() + 1)",
    "settings.calls += 1",
    "slotted.calls += 1",
    "y = y * counter(1)",
    "y = y * helper()",
    "tally()[0] += 1",
    "ramp(4).mul_(2)",
    "type(self).calls += 1",
    "self.steps += 1",
    "self.notes['total'].add_(1)",
    "self.notes['last'] = y",
    "self.mean.data.mul_(0.9).add_(y.mean(0))",
    "self.mean.data = y.mean(0)",
    "x.data.add_(1)",
    "torch.manual_seed(len(x))",
    "random.seed(3)",
    "np.random.seed(3)",
    "y = y * random.random()",
    "y = y + torch.randn(4)",
    "with torch.random.fork_rng(): y = y + torch.rand(())",
]
EDITS = [
    "gain = 3.0",
    "total.add_(2)",
    "array[0] = 5",
    "count = 7",
    "seen.clear()",
    "tally()[0] = 4",
]


def program_of(statements, edits=("", "", "")):
    def program(prepare):
        scope = {"__name__": "script"}
        exec(SETUP.replace("BODY", indent("\n".join(statements), " " * 8)), scope)
        net, seen = prepare(scope["Net"]().eval()), []
        for edit in edits:
            exec(edit, scope)
            x, given = torch.randn(3, 4), [torch.ones(4)]
            seen += [net(x, given), x, given]
        return [seen, scope["state"](net)]

    return program


@pytest.mark.parametrize("statement", PURE)
def test_what_only_reads_state_is_compiled_and_follows_it(statement):
    record = same_as_eager(program_of([statement], ["", *EDITS]))
    assert record.refusals == 0


@pytest.mark.parametrize("statement", IMPURE)
def test_each_effect_happens_once_in_each_call(statement):
    assert same_as_eager(program_of([statement])).refusals > 0


@pytest.mark.parametrize("seed", range(40))
def test_drawn_programs(seed):
    draw = random.Random(seed)
    statements = draw.sample(PURE, 3) + draw.sample(IMPURE, draw.randint(0, 2))
    draw.shuffle(statements)
    if draw.random() < 0.5:  # An effect that begins later, and an error that hides one.
        statements[-1:] = ["if gain > 2:", indent(statements[-1], "    ")]
    if draw.random() < 0.3:
        statements = [
            "try:",
            *(indent(each, "    ") for each in statements),
            "except Exception: pass",
        ]
    same_as_eager(program_of(statements, draw.choices([*EDITS, "", ""], k=5)))


def calls_of(function, *calls, **settings):
    def program(prepare):
        model = prepare(Applying(function))
        return [outcome(model, *arguments) for arguments in calls]

    return same_as_eager(program, **settings)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: float(x.abs().max()),
        lambda x: x.abs().max().item(),
        lambda x: max(x.tolist()),
        lambda x: np.asarray(x).max().item(),
        lambda x: 2.0 if len(x.nonzero()) > 1 else 3.0,
        lambda x: 2.0 if torch.equal(x, x.abs()) else 3.0,
        lambda x: float(f"{x.max():.1f}"),
    ],
)
@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_an_error_that_only_a_trace_meets_is_not_swallowed(read, swallowed):
    def function(x):
        peak = 1.0
        with contextlib.suppress(swallowed):
            peak = read(x)
        return x / peak

    assert calls_of(function, [torch.tensor([1.0, 0])], [torch.tensor([9.0, 2])]).refusals == 2


@pytest.mark.parametrize(
    "require",
    [
        lambda fine: torch._assert(fine.all(), "negative"),
        lambda fine: torch._assert_async(fine.all()),
        lambda fine: torch._check_tensor_all(fine),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "tvm"])
def test_an_assertion_is_compiled_and_still_fails(require, backend):
    good, bad = torch.ones(3), torch.tensor([1.0, -1, 1])
    record = calls_of(lambda x: (require(x > 0), x * 2)[1], [good], [bad], [good], backend=backend)
    assert record.compiled_calls == 2


def test_pythons_own_assertion_fails():
    def function(x):
        assert (x > 0).all()
        return x * 2

    calls_of(function, [torch.ones(3)], [-torch.ones(3)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.InstanceNorm1d(3, track_running_stats=True),
        lambda: nn.BatchNorm1d(3),
        lambda: nn.Embedding(9, 3, max_norm=0.5),
    ],
)
def test_layers_that_update_their_own_tensors(make):
    def program(prepare):
        layer = prepare(make())
        for step in (1, 2):
            is_table = isinstance(layer, nn.Embedding)
            layer(torch.tensor([step]) if is_table else torch.randn(2, 3, 5) + step)
        return layer.state_dict()

    same_as_eager(program)


def test_statistics_that_a_function_updates():
    def program(prepare):
        mean, variance = torch.zeros(3), torch.ones(3)
        model = prepare(Applying(lambda x: functional.batch_norm(x, mean, variance, training=True)))
        return [model(torch.randn(5, 3)) for _ in range(2)], mean, variance

    same_as_eager(program)


def test_lists_and_dicts_that_a_call_changes():
    def function(x, given, notes, again):
        notes["sum"] = x + given.pop(0)
        given += [x, x * 2, "text"]
        del notes["old"]
        return x * len(again), given

    def program(prepare):
        model, seen = prepare(Applying(function)), []
        for _ in range(2):
            x, given, notes = torch.randn(3), [torch.randn(3), 5], {"old": 1}
            result = model(x, given, notes, given)
            seen += [result, given, notes, result[1] is given, given[1] is x]
        return seen

    assert same_as_eager(program).refusals == 0


def test_a_list_that_is_both_given_and_kept():
    def program(prepare):
        kept = []
        model = prepare(Applying(lambda x, given: given.append(1) or x * len(kept)))
        return [model(torch.ones(1), []), model(torch.ones(1), kept), kept]

    same_as_eager(program)


def test_a_list_that_is_kept_and_returned():
    def program(prepare):
        kept = [1]
        return prepare(Applying(lambda x: (x + 1, kept)))(torch.ones(1))[1] is kept

    same_as_eager(program)


def test_files_queues_and_the_environment(tmp_path, capsys):
    def program(prepare):
        file, contexts, seen = tmp_path / "gain", queue.Queue(), []
        os.environ["TEST_CALLS"] = ""
        effects = [
            lambda: float(file.read_text()),
            lambda: contexts.put(1) or 1.0,
            lambda: os.environ.update(TEST_CALLS=os.environ["TEST_CALLS"] + "x") or 1.0,
            lambda: print("called") or 1.0,
            lambda: sys.stdout.write("called") / 6,
        ]
        for effect in effects:
            model = prepare(Applying(lambda x, effect=effect: x * effect()))
            for gain in "23":
                file.write_text(gain)
                seen.append(model(torch.ones(1)))
        return seen, contexts.qsize(), os.environ.pop("TEST_CALLS"), capsys.readouterr().out

    same_as_eager(program)


def test_logging_does_not_keep_a_call_from_compiling():
    log = logging.getLogger("model")
    assert calls_of(lambda x: log.info("called") or x + 1, [torch.ones(1)]).compiled_calls == 1


def test_a_module_that_is_first_imported_by_a_call_holds_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "late_tables.py").write_text("import torch\nRAMP = torch.arange(3.0)")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        from late_tables import RAMP

        with contextlib.suppress(ImportError):
            import not_installed  # noqa: F401
        return x + RAMP

    def program(prepare):
        results = [prepare(Applying(function))(torch.ones(3))]
        return results, sys.modules.pop("late_tables").RAMP

    assert same_as_eager(program).compiled_calls == 1


@pytest.mark.parametrize("inner", [lambda row: row * 2, lambda row: print(end="") or row * 2])
def test_a_trace_that_is_stopped_leaves_no_mode_on(inner):
    def function(x):
        with torch.autocast("cpu"), torch.enable_grad():
            return torch.vmap(inner)(x)

    calls_of(function, [torch.ones(2, 2)])
    assert not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))


def test_a_debuggers_hooks_are_put_back():
    def hook(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        calls_of(lambda x: x.sin() * 41, [torch.ones(1)])
        assert sys.gettrace() is hook and sys.getprofile() is None
    finally:
        sys.settrace(before)


EFFECTS = {
    "a context manager that is left as a trace stops": """
        ticks = itertools.count()
        @contextlib.contextmanager
        def counted():
            try: yield
            finally: log.append(1)
        def forward(self, x):
            with counted():
                return x * next(ticks)
    """,
    "printing as a trace stops": """
        def forward(self, x):
            try: return print("in") or x + 1
            finally: print("out")
    """,
    "a lock that a trace would keep": """
        lock = threading.Lock()
        def forward(self, x):
            assert lock.acquire(timeout=5)
            y = x * float(x.sum())
            lock.release()
            return y
    """,
    "printing through a partial": """
        say = functools.partial(print, "called")
        def forward(self, x): return say() or x + 1
    """,
    "a context variable with no default": """
        calls = contextvars.ContextVar("calls")
        def state(net): return calls.get()
        def forward(self, x):
            calls.set(calls.get(0) + 1)
            return x + 1
    """,
    "a log that is turned on": """
        logger, handler = logging.getLogger("script"), logging.Handler()
        handler.emit = lambda record: log.append(record.getMessage())
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel("INFO")
        def edit(net): logger.setLevel("DEBUG")
        def forward(self, x): return logger.debug("%s rows", len(x)) or x + 1
    """,
    "a warning that is shown each time": """
        warnings.resetwarnings(), warnings.filterwarnings("ignore", "old")
        def edit(net): warnings.filterwarnings("always", "old")
        def show(message, *rest, original=warnings.showwarning):
            log.append(1) if str(message) == "old" else original(message, *rest)
        warnings.showwarning = show
        def forward(self, x): return warnings.warn("old") or x + 1
    """,
    "a switch that is left off": """
        def edit(net): torch.backends.mkldnn.enabled = True
        undo.callback(edit, None)
        def state(net): return torch.backends.mkldnn.enabled
        def forward(self, x):
            torch.backends.mkldnn.enabled = False
            return x + 1
    """,
    "another switch that is left changed": """
        def edit(net): torch.backends.cudnn.benchmark = False
        undo.callback(edit, None)
        def state(net): return torch.backends.cudnn.benchmark
        def forward(self, x):
            torch.backends.cudnn.benchmark = True
            return x + 1
    """,
    "gradients that are left off": """
        def make(): return Net().requires_grad_(False)
        def call(net, later):
            with torch.set_grad_enabled(later):
                return net(torch.ones(4)), torch.is_grad_enabled()
        def forward(self, x):
            torch.set_grad_enabled(False)
            return x + 1
    """,
    "state that is kept by thread": """
        gains = {threading.get_ident(): 3.0}
        def call(net, later):
            work = torch.no_grad()(lambda: log.append(net(torch.ones(4))))
            thread = threading.Thread(target=work)
            (thread.start(), thread.join()) if later else thread.run()
        def forward(self, x): return x * gains.get(threading.get_ident(), 1.0)
    """,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_effects_that_are_easy_to_miss(name, capfd):
    assert script(EFFECTS[name]).refusals > 0
    assert "def forward" not in capfd.readouterr().err


def test_a_call_that_is_refused_and_then_counts_is_not_traced_each_time(monkeypatch):
    traces, traced = [], lookup._traced
    monkeypatch.setattr(lookup, "_traced", lambda context: traces.append(1) or traced(context))
    script("""
        class Net(Net): calls = 0
        def state(net): return net.calls
        def forward(self, x):
            y = x / float(x.max())
            self.calls += 1
            return y
    """)
    assert len(traces) <= 2  # The second is after the edit.
