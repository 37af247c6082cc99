"""Runs a program twice, plainly and compiled, from the same start."""

import contextlib
import io
import random
import sys
import textwrap
import types
import warnings

import numpy as np
import pytest
import torch

import accel
from accel.dispatch.regions import Regions


def same_as_eager(program, backend="eager", **settings):
    """`program(prepare)` makes a model, passes it through `prepare`, and returns what it saw.

    Returns the compiled model's record, with `refusals`: the calls that were not compiled whole.
    """
    models, whole_calls, note = [], [], Regions.note_whole_call

    def compiled(model):
        models.append(accel.compile(model, backend, **settings))
        return model

    def run(prepare):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen = program(prepare)
        streams = [random.random(), np.random.rand(), torch.rand(())]
        return [seen, streams], [each for each in caught if each.category is accel.FallbackWarning]

    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Regions, "note_whole_call", lambda x: whole_calls.append(x._module) or note(x)
        )
        (expected, _), (seen, warned) = run(lambda model: model), run(compiled)
    torch.testing.assert_close(_plain(seen), _plain(expected), equal_nan=True)
    records = [accel.report(model)["model"] for model in models]
    assert bool(warned) == any(record.eager_calls for record in records)
    record = records[0]
    record.refusals = record.compiled_calls + record.eager_calls - whole_calls.count(models[0])
    return record


SCRIPT = """
import collections, contextlib, contextvars, dataclasses, enum, functools, itertools, logging
import os, sys, threading, warnings, weakref
import numpy as np, torch
from torch import nn

gain, log = 1.0, []

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)
    def forward(self, x): return forward(self, x)

def make(): return Net().eval()
def call(net, later): return net(torch.rand(3, 4) * (9 if later else 1))
def state(net): return None
def edit(net):
    global gain
    gain = 3.0
"""


def script(source, backend="eager", **settings):
    """Runs `SCRIPT` and then `source`, calls the model, edits something and calls it again."""

    def program(prepare):
        module, printed = types.ModuleType("script"), io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.ExitStack() as undo:
            sys.modules["script"], module.undo = module, undo
            undo.callback(sys.modules.pop, "script")
            exec(SCRIPT + textwrap.dedent(source), vars(module))
            net = prepare(module.make())
            seen = [outcome(module.call, net, False) for _ in range(3)]
            assert not isinstance(seen[0], str)
            module.edit(net)
            seen += [outcome(module.call, net, True) for _ in range(3)]
            return seen, module.state(net), module.log, printed.getvalue()

    return same_as_eager(program, backend, **settings)


def outcome(function, *arguments):
    """What a call returns, or the name of what it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return type(error).__name__


def _plain(value):
    """With text and strides as tensors, which `assert_close` can compare."""
    match value:
        case str():
            return torch.tensor(list(value.encode()))
        case torch.Tensor():
            strides = [
                step for step, size in zip(value.stride(), value.shape, strict=True) if size > 1
            ]
            return [value, torch.tensor(strides)]
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    return value
