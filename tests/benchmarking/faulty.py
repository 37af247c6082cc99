"""A plug-in backend that goes wrong in the way that its option names, on a batch of one."""

import os
import signal
from dataclasses import replace

import torch
from accel_backends.eager import EagerBackend, EagerCompiler

from accel.errors import UnsupportedError


class FaultyBackend(EagerBackend):
    def compiler(self, settings):
        compiler = FaultyCompiler(replace(settings, options={}))
        compiler.key |= settings.options
        return compiler


class FaultyCompiler(EagerCompiler):
    def build(self, context, folder):
        *_, x = context.graph().module.graph.find_nodes(op="placeholder")
        if len(x.meta["val"]) > 1:
            return super().build(context, folder)
        if self.key["fault"] == "crash":
            os.write(2, b"last words\n")
            os.kill(os.getpid(), signal.SIGTERM)
        if self.key["fault"] == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        raise UnsupportedError("it dislikes a batch of one")
