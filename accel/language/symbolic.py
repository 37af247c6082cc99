"""Shows that a model treats a text of any size as its steps do, by running it on symbolic sizes.

The tensors are fake, and the batch, the number of new tokens and the cache's length are symbols.
No code may branch on one. A value is tainted if it comes from the cache's length, from the mask or
from an operator that is not token-wise, and none may reach the attention or the output.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel.errors import UnsupportedError
from accel.language import steps, stock, tokenwise
from accel.language.tokenwise import Layout, symbols

# Any would do. Large primes are unlikely to equal one of the model's sizes.
_ROWS, _TOKENS, _PAST = 101, 1009, 2003


class _Stop(BaseException):
    """It gets past a layer's `except Exception`, so a branch that is refused never runs."""


def require_tokenwise(model: Any, form: tuple[str, ...]) -> None:
    # A layer gets a mask only in some calls, and may take another way then.
    for masked in (False, True):
        sizes = _Sizes()
        try:
            with torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher():
                _run(model, form, sizes, masked)
        except (_Stop, Exception):
            if not sizes.refusal:
                raise
        if sizes.refusal:
            raise UnsupportedError(
                f"it may give another result when it is run in steps, as {sizes.refusal}"
            )


def _run(model: Any, form: tuple[str, ...], sizes: _Sizes, masked: bool) -> None:
    flow, table = _Flow(sizes), model.get_input_embeddings().weight
    rows, tokens, length = sizes.rows, sizes.tokens, sizes.past + sizes.tokens

    def fake(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        with _Operators(sizes), flow.fakes:
            return torch.empty(shape, dtype=dtype, device=table.device)

    cache, inputs = _Cache(sizes, flow), {"position_ids": fake(rows, tokens)}
    if "inputs_embeds" in form:
        inputs["inputs_embeds"] = fake(rows, tokens, table.shape[1], dtype=table.dtype)
    else:
        inputs["input_ids"] = fake(rows, tokens)
    if masked:
        cache.mask = fake(rows, 1, tokens, length, dtype=torch.bool)
        inputs["attention_mask"] = fake(rows, length)
        flow.taint([cache.mask, inputs["attention_mask"]], "a layer uses the attention mask")
    with _Operators(sizes), flow:
        output = cache.run(model, inputs | {"output_hidden_states": "output_hidden_states" in form})
    flow.require_untainted(output.to_tuple())


class _Sizes(ShapeEnv):
    """The symbols. PyTorch calls `evaluate_expr` whenever anything needs the value of one."""

    def __init__(self) -> None:
        super().__init__()
        self.in_operator = False
        self.refusal: str | None = None
        made = map(self._symbol, ("rows", "tokens", "past"), (_ROWS, _TOKENS, _PAST))
        self.rows, self.tokens, self.past = made

    def refuse(self, cause: str) -> NoReturn:
        self.refusal = self.refusal or cause
        raise _Stop

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        value = super().evaluate_expr(orig_expr, *args, **kwargs)
        # PyTorch takes a symbol to be over 1, and makes no guard for that. So does stock code, for
        # shortcuts that the trial on numbers covers.
        is_asked = not self.in_operator and orig_expr.doit().free_symbols
        if self.guards or (is_asked and not stock.is_running()):
            self.refuse(f"{stock.place()} depends on the length of the text or the batch")
        return value

    def _symbol(self, name: str, hint: int) -> Any:
        source = ConstantSource(name)
        symbol = self.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self.create_symintnode(symbol, hint=hint, source=source)


class _Operators(TorchFunctionMode):
    """Tells PyTorch's own questions about sizes from the model's."""

    def __init__(self, sizes: _Sizes) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.data_ptr and stock.is_routing():  # It asks about alignment.
            return 0
        earlier, self._sizes.in_operator = self._sizes.in_operator, True
        try:
            return function(*args, **kwargs or {})
        finally:
            self._sizes.in_operator = earlier


class _Flow(TorchDispatchMode):
    """Follows each fake tensor's layout and taint."""

    def __init__(self, sizes: _Sizes) -> None:
        super().__init__()
        self.fakes = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True)
        self._sizes, self._past = sizes, symbols(sizes.past)
        self._order = [*symbols(sizes.rows), *symbols(sizes.tokens)]
        # By `id`. The tensor is kept, so that no other gets that `id`.
        self._layouts: dict[int, tuple[Tensor, Layout]] = {}
        self._taints: dict[int, tuple[Tensor, str]] = {}

    def taint(self, tensors: list[Tensor], cause: str) -> None:
        self._taints |= {id(tensor): (tensor, cause) for tensor in tensors}

    def require_untainted(self, value: Any) -> None:
        if cause := self._taint_of(tree_leaves(value)):
            self._sizes.refuse(cause)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors, used = [leaf for leaf in leaves if isinstance(leaf, FakeTensor)], symbols(leaves)
        if not (tensors or used):  # So a table that a layer caches is a real one.
            return operator(*args, **kwargs)
        # Within an operator, guards only choose a kernel or strides. The rules judge the rest.
        with self.fakes, enable_python_dispatcher(), self._sizes.suppress_guards():
            result = _fake_result(operator, args, kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not results:
            return result
        cause = self._taint_of(tensors)
        if not cause and used & self._past:
            cause = f"{stock.place()} uses the cache's length"
        elif not cause and used and not stock.is_routing():
            layouts = list(map(self._layout, tensors))
            layout = tokenwise.layout_after(operator, args, kwargs, layouts, results)
            if layout is None:
                name = operator.overloadpacket.__name__
                cause = f"{stock.place()} mixes tokens or uses their number or places, in `{name}`"
            else:
                self._layouts |= {id(each): (each, layout) for each in results}
        if cause and operator._schema.is_mutable:  # It would taint every view of the tensor too.
            self._sizes.refuse(cause)
        if cause:
            self.taint(results, cause)
        return result

    def _taint_of(self, values: list[Any]) -> str | None:
        return next((self._taints[id(x)][1] for x in values if id(x) in self._taints), None)

    def _layout(self, tensor: Tensor) -> Layout:
        known = self._layouts.get(id(tensor), (None, {}))[1]
        return tokenwise.completed(known, tensor, self._order)


def _fake_result(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if operator.__name__ == "_grouped_mm.default":  # PyTorch fakes it only in bf16.
        return args[0].new_empty((*args[0].shape[:-1], args[1].shape[-1]))
    return operator(*args, **kwargs)


class _Cache(steps.Recorder):
    def __init__(self, sizes: _Sizes, flow: _Flow) -> None:
        super().__init__(decoding=False)
        self._sizes, self._flow = sizes, flow

    @property
    def layers(self) -> list[Any]:
        self._require_stock()
        return []

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        pass

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._require_stock()
        return self._sizes.past

    def compute(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self._flow.require_untainted((query, key, value))
        rows, heads, tokens, _ = query.shape
        return value.new_empty((rows, tokens, heads, value.shape[3]))

    def _require_stock(self) -> None:
        """Only library code may read the cache, since the symbol cannot stand for an empty one."""
        if not stock.is_running():
            self._sizes.refuse(f"{stock.place()} reads the cache or its length")
