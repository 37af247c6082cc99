"""Compiling a small module, and reading the program that a backend made of it."""

import copy
import re

import torch
from torch import nn

import accel
from tests.contract.pairs import distance


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    """`function(net, *inputs)` over the layers that `layers()` makes, with seeded weights."""

    def __init__(self, function, layers=dict):
        super().__init__()
        self.function = function
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for name, layer in layers().items():
                self.add_module(name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Compiled:
    def __init__(self, backend, plain, **settings):
        self.plain = plain
        self.fast = accel.compile(copy.deepcopy(plain), backend, strict=True, **settings)

    @property
    def record(self):
        return accel.report(self.fast)["model"]

    @torch.no_grad()
    def error(self, *inputs):
        calls = self.record.compiled_calls
        self.result = self.fast(*inputs)
        assert self.record.compiled_calls == calls + 1
        return distance(self.result, self.plain(*inputs))

    def count(self, function):
        """How often the latest program calls functions whose names match."""
        program = (self.record.artifacts[-1] / "program.py").read_text()
        return len(re.findall(rf"^    v\d+ = {function}\(", program, re.MULTILINE))


def exact(backend, plain, *inputs, **options):
    compiled = Compiled(backend, plain, precision="fp32", options=options)
    assert compiled.error(*inputs) < 1e-5
    return compiled
