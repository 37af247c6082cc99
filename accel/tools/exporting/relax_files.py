"""The files of a Relax export: their names, and which of them are as accel wrote them."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from accel.errors import AccelError, summarise
from accel.tools import files

INDEX, VERSION = "relax-export.json", 1
SUFFIX = ".relax.json"
PARAMETERS_HASH = "parameters_sha256"


def module_name(component: str, number: int) -> str:
    return f"{component}{'' if number == 1 else f'.{number}'}{SUFFIX}"


def parameters_name(component: str) -> str:
    return f"{component}.safetensors"


def read_index(folder: Path) -> dict[str, Any]:
    try:
        contents = json.loads((folder / INDEX).read_bytes())
        version, components = int(contents["version"]), dict(contents["components"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise unreadable(folder, error) from error
    if version > VERSION:
        raise AccelError(
            f"{folder} is an export of version {version}, and this accel reads up to {VERSION}. "
            "Upgrade accel."
        )
    return components


def unreadable(folder: Path, error: Exception) -> AccelError:
    return AccelError(
        f"Cannot read {folder / INDEX} ({summarise(error)}). Give a model, or a whole folder that "
        '`accel.export(model, path, "relax")` wrote.'
    )


class EarlierExport:
    """What an earlier export left in a folder, into which `modules` are to be exported."""

    def __init__(self, folder: Path, modules: Mapping[str, nn.Module]) -> None:
        self._folder, self._modules = folder, modules
        self._index = read_index(folder) if files.recognises(_is_index, folder / INDEX) else {}

    def module_hashes(self, component: str) -> dict[str, str]:
        calls = self._index[component]["calls"] if component in self._index else []
        return {Path(call["module"]).name: call["sha256"] for call in calls}

    def is_ours(self, file: Path) -> bool:
        for component, entry in self._index.items():
            if digest := self.module_hashes(component).get(file.name):
                return files.sha256(file) == digest
            if file.name == entry["parameters"] and PARAMETERS_HASH in entry:
                return files.sha256(file) == entry[PARAMETERS_HASH]
            if file.name == entry["parameters"]:
                return self._has_exported_parameters(component, file)
        return file.name == INDEX and _is_index(file)

    def entries_except(self, replaced: Mapping[str, Any]) -> dict[str, Any]:
        """Add missing hashes now, since a new index loses the order of the files' times."""
        entries = {name: dict(entry) for name, entry in self._index.items() if name not in replaced}
        for name, entry in entries.items():
            if PARAMETERS_HASH not in entry:
                file = self._folder / parameters_name(name)
                is_ours = files.recognises(
                    functools.partial(self._has_exported_parameters, name), file
                )
                entry[PARAMETERS_HASH] = files.sha256(file) if is_ours else None
        return entries

    def _has_exported_parameters(self, component: str, file: Path) -> bool:
        """For parameters with no hash. A fine-tuned checkpoint may have the very same names."""
        modules = [self._folder / name for name in self.module_hashes(component)]
        with safetensors.safe_open(file, "pt") as stored:
            names = set(stored.keys())
            if stored.metadata() or names != set().union(*map(_weight_names, modules)):
                return False
            # An export writes the modules, then the parameters, and then the index.
            times = [each.stat().st_mtime_ns for each in (modules[-1], file, self._folder / INDEX)]
            if times == sorted(times):
                return True
            # Copying loses that order, but replacing the model's own weights loses nothing.
            module = self._modules[component]
            own = dict(module.named_buffers(remove_duplicate=False)) | module.state_dict()
            return all(torch.equal(stored.get_tensor(name), own[name].cpu()) for name in names)


def _is_index(file: Path) -> bool:
    return all(
        entry["parameters"] == parameters_name(name)
        and all(call["module"].endswith(SUFFIX) and call["sha256"] for call in entry["calls"])
        for name, entry in read_index(file.parent).items()
    )


def _weight_names(module: Path) -> list[str]:
    """In TVM's JSON, an attribute's value follows its name."""
    values = [node.get("data") for node in json.loads(module.read_bytes())["nodes"]]
    return json.loads(values[values.index("weights") + 1])
