"""Telling the ONNX files that accel wrote from any others, and from those that were edited.

Tools keep a model's metadata when they edit it, so the metadata holds hashes and not a mere mark.
Protocol buffers merge when they are joined, so a property is added by appending to the file.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

from accel.tools import files

DATA = ".data"
_OWN_HASH, _DATA_HASH = "accel.sha256", "accel.data.sha256"
# PyTorch's exporter notes on each node the class that it traced. 0.1.0's path lacks `tools`.
_TRACED_CLASS = re.compile(r"accel\.(tools\.)?exporting\.onnx\._Flat")
_LARGEST_MODEL_BYTES = 2**31
_LONGEST_SAVE_SECONDS = 60


def append_hashes(file: Path) -> None:
    for key, hashed in ((_DATA_HASH, file.with_name(file.name + DATA)), (_OWN_HASH, file)):
        if hashed.exists():
            with file.open("ab") as out:
                out.write(_property(key, files.sha256(hashed)))


def is_ours(file: Path) -> bool:
    """For a model, or for its external data."""
    import onnx

    model_file = file.with_name(file.name.removesuffix(DATA))
    if model_file.stat().st_size > _LARGEST_MODEL_BYTES:
        return False
    content = model_file.read_bytes()
    model = onnx.load_model_from_string(content)
    hashes = {each.key: each.value for each in model.metadata_props}
    if _OWN_HASH not in hashes:
        return _was_traced_here(model) and (
            file == model_file or _is_data_of(file, model, model_file)
        )
    hashed = memoryview(content)[: -len(_property(_OWN_HASH, hashes[_OWN_HASH]))]
    if hashlib.sha256(hashed).hexdigest() != hashes[_OWN_HASH]:
        return False
    return file == model_file or (_DATA_HASH in hashes and files.sha256(file) == hashes[_DATA_HASH])


def _property(key: str, value: str) -> bytes:
    import onnx

    entry = onnx.StringStringEntryProto(key=key, value=value)
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def _was_traced_here(model: Any) -> bool:
    """For a file with no hashes: whether the exporter's notes name accel's wrapper."""
    notes = (each.value for node in model.graph.node for each in node.metadata_props)
    is_as_exported = model.producer_name == "pytorch" and not model.metadata_props
    return is_as_exported and any(map(_TRACED_CLASS.search, notes))


def _is_data_of(data: Path, model: Any, model_file: Path) -> bool:
    """Data is written just before its model, and ends with the last weight."""
    places = [{x.key: x.value for x in weight.external_data} for weight in model.graph.initializer]
    ends = [int(x["offset"]) + int(x["length"]) for x in places if x.get("location") == data.name]
    delay = model_file.stat().st_mtime - data.stat().st_mtime
    return data.stat().st_size == max(ends, default=None) and 0 <= delay < _LONGEST_SAVE_SECONDS
