"""Runs a program twice, plainly and compiled, from the same start."""

import random
import warnings

import numpy as np
import torch

import accel


def same_as_eager(program, backend="eager", **settings):
    """`program(prepare)` makes a model, passes it through `prepare`, and returns what it saw.

    Returns the compiled model's record.
    """
    models = []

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

    with torch.random.fork_rng():
        (expected, _), (seen, warned) = run(lambda model: model), run(compiled)
    torch.testing.assert_close(_plain(seen), _plain(expected), equal_nan=True)
    records = [accel.report(model)["model"] for model in models]
    assert bool(warned) == any(record.eager_calls for record in records)
    return records[0]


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
