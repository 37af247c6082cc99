"""Exports as Relax modules, which build and tune without the model. See docs/export.md."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from accel.dispatch.builds import stored_build
from accel.dispatch.configuration import choose
from accel.dispatch.contexts import CallContext, StoreContext
from accel.dispatch.records import Record, Report
from accel.errors import AccelError
from accel.model.components import select_components
from accel.protocol import Exporter, Graph, Precision
from accel.store import Store
from accel.tools import files
from accel.tools.exporting import relax_files
from accel.tools.exporting.relax_files import INDEX, PARAMETERS_HASH, SUFFIX, VERSION

_CPU = torch.device("cpu")


class Writer:
    def __init__(self, folder: Path, modules: Mapping[str, nn.Module], store: Store) -> None:
        exporter = choose("", "tvm", _CPU, None, "auto", None, store).compiler(_CPU, "auto")
        assert isinstance(exporter, Exporter)
        self._exporter = exporter
        self._earlier = relax_files.EarlierExport(folder, modules)
        self.is_ours = self._earlier.is_ours

    def file_names(self, component: str, calls: int) -> list[str]:
        modules = [relax_files.module_name(component, number + 1) for number in range(calls)]
        return [INDEX, relax_files.parameters_name(component), *modules]

    def earlier_names(self, component: str) -> list[str]:
        return list(self._earlier.module_hashes(component))

    def write(self, calls: Sequence[tuple[CallContext, int]], folder: Path) -> dict[str, str]:
        index: dict[str, Any] = {}
        for name in dict.fromkeys(context.name for context, _ in calls):
            own = [(context, count) for context, count in calls if context.name == name]
            entries = [self._call(*call, folder, number) for number, call in enumerate(own, 1)]
            file = folder / relax_files.parameters_name(name)
            _save_parameters([context for context, _ in own], file)
            parameters = {"parameters": file.name, PARAMETERS_HASH: files.sha256(file)}
            index[name] = {**parameters, "calls": entries}
        # Components that an earlier export put here, and this one does not, stay usable.
        contents = {"version": VERSION, "components": self._earlier.entries_except(index) | index}
        (folder / INDEX).write_text(json.dumps(contents, indent=2), encoding="utf-8")
        return {name: component["calls"][0]["module"] for name, component in index.items()}

    def _call(self, context: CallContext, count: int, folder: Path, number: int) -> dict[str, Any]:
        file = folder / relax_files.module_name(context.name, number)
        self._exporter.export(context, file)
        facts = {
            "description": context.description,
            "fingerprint": context.fingerprint,
            "count": count,
        }
        return {"module": file.name, "sha256": files.sha256(file), **facts}


class ExportedCall(StoreContext):
    def __init__(self, name: str, entry: Mapping[str, Any], folder: Path, store: Store) -> None:
        self.name, self.store, self._entry = name, store, entry
        self.exported = file = folder / Path(entry["module"]).name
        if not file.is_file() or files.sha256(file) != entry["sha256"]:
            raise AccelError(f"{file} is missing, damaged or edited. Copy or export it again.")

    @property
    def description(self) -> str:
        return self._entry["description"]

    @property
    def fingerprint(self) -> str:
        return self._entry["fingerprint"]

    def graph(self) -> Graph:
        raise AccelError("Only the tvm backend can build a Relax export. Leave the backend out.")


def is_export(path: Path) -> bool:
    return path.name.endswith((SUFFIX, INDEX)) or (path / INDEX).is_file()


def read(
    path: str | os.PathLike[str], components: str | Iterable[str] | None, store: Store
) -> list[tuple[ExportedCall, int]]:
    """The calls of an export's folder, or of one module file in it."""
    given = Path(path).expanduser()
    folder = given.parent if given.name.endswith((SUFFIX, INDEX)) else given
    index = select_components(relax_files.read_index(folder), components)
    try:
        calls = [
            (ExportedCall(name, entry, folder, store), int(entry["count"]))
            for name, component in index.items()
            for entry in component["calls"]
            if not given.name.endswith(SUFFIX) or entry["module"] == given.name
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise relax_files.unreadable(folder, error) from error
    if not calls:
        raise AccelError(f"{folder / INDEX} does not list {given.name}. Export it again.")
    store.require_usable()
    return calls


def build(
    path: str | os.PathLike[str],
    backend: str,
    target: str | None,
    precision: Precision,
    components: Iterable[str] | None,
    options: Mapping[str, Any],
    work_dir: Path | None,
) -> Report:
    """Fill the work folder with the builds that the exported model would make."""
    store, report = Store(work_dir), Report()
    config = choose("", backend, _CPU, target, precision, options, store)
    compiler = config.compiler(_CPU, precision)
    for call, _ in read(path, components, store):
        record = report.setdefault(call.name, Record(config.backend_name, precision))
        stored_build(call, compiler, record, lambda folder: None)
    return report


def _save_parameters(contexts: Sequence[CallContext], file: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    storages = set()
    for context in contexts:
        for name in set(context.graph().weights) - tensors.keys():
            tensor = context.weights()[name].read().cpu().contiguous()
            shared = tensor.untyped_storage() in storages  # safetensors refuses these.
            tensors[name] = tensor.clone() if shared else tensor
            storages.add(tensor.untyped_storage())
    try:
        safetensors.torch.save_file(tensors, file)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
