"""TVM in this process, and what its LLVM says of this processor.

A warm start needs only TVM's native libraries. Its Python package takes a second to import.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm_ffi.serialization import to_json_graph_str

from accel.protocol import without_collections


@without_collections()
def import_tvm() -> None:
    """Do this before importing a module that imports TVM."""
    hook = sys.excepthook
    importlib.import_module("tvm")
    sys.excepthook = hook  # TVM's would end the program's child processes on an uncaught error.


@functools.cache
def host_features() -> frozenset[str]:
    """What this processor has, which in a virtual machine may be less than its name implies."""
    # As JSON, since TVM can no longer be imported once Python has seen one of its objects.
    graph = json.loads(to_json_graph_str(_ask_llvm("GetHostCPUFeatures")))
    nodes = [node.get("data") for node in graph["nodes"]]
    entries = nodes[graph["root_index"]]
    pairs = zip(entries[::2], entries[1::2], strict=True)
    return frozenset(nodes[name] for name, flag in pairs if nodes[nodes[flag]["value"]])


def host_model() -> str:
    return str(_ask_llvm("GetHostCPUName"))


def _ask_llvm(question: str) -> Any:
    _load_libraries()
    return tvm_ffi.get_global_func(f"tvm.codegen.llvm.{question}")()


@functools.cache
def _load_libraries() -> None:
    """As the package does, if it is laid out as its wheel is."""
    spec: Any = importlib.util.find_spec("tvm")
    runtime, compiler = (
        Path(spec.origin).with_name("lib") / f"libtvm_{name}.so" for name in ("runtime", "compiler")
    )
    if "TVM_LIBRARY_PATH" in os.environ or not compiler.exists():
        import_tvm()
    else:
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(compiler))
