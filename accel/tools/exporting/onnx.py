"""Exports as ONNX, with every batch, size and length that the model allows left open."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_flatten_with_path

from accel.capture.numbers import as_tensor, branched_on
from accel.capture.replay import Replay
from accel.capture.structure import unflatten
from accel.dispatch.contexts import CallContext
from accel.errors import AccelError, summarise
from accel.protocol import tracing
from accel.store import Store
from accel.tools.exporting import onnx_hashes

_AXES = {2: ("batch", "length"), 3: ("batch", "length"), 4: ("batch", None, "height", "width")}
# Past this, PyTorch saves the weights as external data.
_MOST_INLINE_BYTES = 1536 * 2**20


class Writer:
    is_ours = staticmethod(onnx_hashes.is_ours)

    def __init__(self, folder: Path, modules: Mapping[str, nn.Module], store: Store) -> None:
        self._modules = modules
        if importlib.util.find_spec("onnxscript") is None:
            raise AccelError(
                'Exporting to ONNX needs the "onnx" extra: `pip install ".[onnx]"` in accel\'s '
                "source folder."
            )

    def file_names(self, component: str, calls: int) -> list[str]:
        """The data file may prove unneeded, if the call does not use all the weights."""
        size = sum(weight.nbytes for weight in self._modules[component].parameters())
        return self.earlier_names(component)[: 1 + (size > _MOST_INLINE_BYTES)]

    def earlier_names(self, component: str) -> list[str]:
        return [f"{component}.onnx", f"{component}.onnx{onnx_hashes.DATA}"]

    def write(self, calls: Sequence[tuple[CallContext, int]], folder: Path) -> dict[str, str]:
        names: dict[str, str] = {}
        for context, _ in calls:
            if context.name not in names:
                names[context.name] = f"{context.name}.onnx"
                _convert(context).save(folder / names[context.name])
                onnx_hashes.append_hashes(folder / names[context.name])
        return names


class _Flat(nn.Module):
    """The component as a function of the tensors and numbers that it really uses."""

    def __init__(self, context: CallContext) -> None:
        super().__init__()
        conditional = branched_on(context.capture.premises.conditions)
        # An ONNX file holds one graph, so a number that the code branches on is fixed.
        self.positions = sorted(set(context.capture.inputs) - conditional)
        self._count = len(context.call.leaves)
        self._replay = Replay(context.state.snapshot, context.call, symbolic=True)
        self._names = {name: name.replace(".", "/") for name in context.state.weights}
        for name, weight in context.state.weights.items():
            values = weight.read().to(weight.source.tensor.dtype)
            self.register_buffer(self._names[name], values)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self.positions, inputs, strict=True))
        weights = {name: getattr(self, attribute) for name, attribute in self._names.items()}
        return self._replay(weights, list(map(given.get, range(self._count))))


def _convert(context: CallContext) -> Any:
    flat = _Flat(context).eval()
    leaves = [context.call.leaves[position] for position in flat.positions]
    inputs = [leaf.clone() if torch.is_tensor(leaf) else as_tensor(leaf) for leaf in leaves]
    if _skips_resizing(context, inputs):
        inputs[0] = nn.functional.pad(inputs[0], (0, 1, 0, 1))
    open_axes = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs)
    input_names = _input_names(context)
    try:
        with tracing, torch.no_grad(), _quietly():
            # Traced here, because the exporter's own way fails on a resize to an open size.
            with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                traced = torch.export.export(
                    flat, tuple(inputs), dynamic_shapes={"inputs": open_axes}, strict=False
                )
            program = torch.onnx.export(
                traced,
                input_names=[input_names[position] for position in flat.positions],
                output_names=_output_names(context, set(input_names.values())),
                verbose=False,
            )
    except Exception as error:
        raise AccelError(
            f"{context.name} has no ONNX form ({summarise(error.__cause__ or error)}). "
            'Leave it out of `components`, or use the format "relax".'
        ) from error
    _name_axes(program)
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about libraries that the model does not use."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def _skips_resizing(context: CallContext, inputs: list[torch.Tensor]) -> bool:
    """diffusers' UNet has a shortcut for sizes that halve evenly, which would fail on others."""
    pictures = [tensor for tensor in inputs if tensor.ndim == 4]
    is_unet = type(context.state.snapshot.root.module).__name__ == "UNet2DConditionModel"
    return is_unet and len(pictures) == 1 and pictures[0] is inputs[0]


def _name_axes(program: Any) -> None:
    """Replace symbols such as "s21" in the inputs' and results' shapes."""
    graph = program.model.graph
    names: dict[str, str] = {}
    for value in graph.inputs:
        for size, name in zip(value.shape, _AXES.get(len(value.shape), ()), strict=False):
            if name and str(size).isidentifier() and str(size) not in names:
                names[str(size)] = f"{value.name}_{name}" if name in names.values() else name

    def rename(size: object) -> int | str:
        if str(size).isdigit():
            return int(str(size))
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))

    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(map(rename, value.shape))


def _input_names(context: CallContext) -> dict[int, str]:
    module = context.state.snapshot.root.module
    args, kwargs, scales = unflatten(
        context.call.structure, map(_Slot, range(len(context.call.leaves)))
    )
    signature = inspect.signature(type(module).forward)
    arguments: dict[str, Any] = {}
    for name, value in list(signature.bind(module, *args, **kwargs).arguments.items())[1:]:
        rest = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments.update(value if rest else {name: value})
    return _paths(arguments | {"adapter_scales": scales})


def _output_names(context: CallContext, taken: set[str]) -> list[str]:
    slots = map(_Slot, range(len(context.capture.outputs)))
    result = unflatten(context.capture.structure, slots, [*context.call.containers])[0]
    paths = _paths(dict(result) if isinstance(result, dict) else {"output": result})
    names = [paths.get(i, f"output.{i}") for i in range(len(context.capture.outputs))]
    if names == ["output.0"]:
        return ["output"]
    return [f"output.{name}" if name in taken else name for name in names]


class _Slot:
    def __init__(self, position: int) -> None:
        self.position = position


def _paths(tree: dict[str, Any]) -> dict[int, str]:
    """Dotted paths, such as "added_cond_kwargs.text_embeds", by the position of each slot."""
    return {
        leaf.position: ".".join(str(step).strip("[]'.") for step in path)
        for path, leaf in tree_flatten_with_path(tree)[0]
        if isinstance(leaf, _Slot)
    }
