"""Shows that a model treats a text of any size as its steps do, by running it on symbolic sizes.

The tensors are fake, and the batch, the number of new tokens and the cache's length are symbols.
No code may branch on one. A value is tainted if it comes from the cache's length, from the mask or
from an operator that is not token-wise, and none may reach the attention or the output.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.modeling_outputs import BaseModelOutput

from accel.errors import UnsupportedError
from accel.language import rotary, stock, tokenwise
from accel.language.cross_steps import CrossRecorder
from accel.language.recorder import Recorder, Traits
from accel.language.tokenwise import Layout, symbols
from accel.sizes import symbol

# Any would do. Large primes are unlikely to equal one of the model's sizes.
_ROWS, _TOKENS, _PAST = 101, 1009, 2003
_MASKS = 8  # More than any model has kinds of.


class _Stop(BaseException):
    """It gets past a layer's `except Exception`, so a branch that is refused never runs."""


def require_tokenwise(model: Any, form: tuple[str, ...]) -> Traits:
    # A layer gets a mask only in some calls, and may take another way then.
    for masked in (False, True):
        sizes = _Sizes()
        try:
            with torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher():
                traits = _run(model, form, sizes, masked)
        except (_Stop, Exception):
            if not sizes.refusal:
                raise
        if sizes.refusal:
            raise UnsupportedError(
                f"it may give another result when it is run in steps, as {sizes.refusal}"
            )
    return traits


def _run(model: Any, form: tuple[str, ...], sizes: _Sizes, masked: bool) -> Traits:
    flow, like = _Flow(sizes), next(model.parameters())
    rows, tokens = sizes.rows, sizes.tokens

    def fake(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        with _Operators(sizes), flow.fakes:
            return torch.empty(shape, dtype=dtype, device=like.device)

    def mask(*shape: int) -> Tensor:
        flow.taint([made := fake(*shape, dtype=torch.bool)], "a layer uses the attention mask")
        return made

    inputs: dict[str, Any] = {"output_hidden_states": "output_hidden_states" in form}
    cache: _Symbolic
    if model.config.is_encoder_decoder:  # Here `tokens` is the length of the encoder's output.
        cache = _CrossCache(torch.ones((), dtype=torch.int64, device=like.device), sizes.past)
        inputs |= {name: fake(rows, 1) for name in form if name.endswith("_ids")}
        inputs["decoder_attention_mask"] = mask(rows, sizes.past)
        inputs["attention_mask"] = mask(rows, tokens)
        states = fake(rows, tokens, int(form[-1]), dtype=like.dtype)
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=states)
        run, shape = functools.partial(cache.run_decoder, model), (1, sizes.past)
    else:
        cache, table = _Cache(decoding=False), model.get_input_embeddings().weight
        inputs["position_ids"] = fake(rows, tokens)
        if "inputs_embeds" in form:
            inputs["inputs_embeds"] = fake(rows, tokens, table.shape[1], dtype=table.dtype)
        else:
            inputs["input_ids"] = fake(rows, tokens)
        if rotary.is_long(model.config):
            inputs[rotary.REACH] = fake()
        run, shape = functools.partial(cache.run, model), (tokens, sizes.past + tokens)
        if masked:
            inputs["attention_mask"] = mask(rows, shape[1])
    cache.sizes, cache.flow = sizes, flow
    cache.spare_masks = [mask(rows, 1, *shape) if masked else None for _ in range(_MASKS)]
    with _Operators(sizes), flow:
        output = run(inputs)
    flow.require_untainted(output.to_tuple())
    return cache.traits


class _Sizes(ShapeEnv):
    """The symbols. PyTorch calls `evaluate_expr` whenever anything needs the value of one."""

    def __init__(self) -> None:
        super().__init__()
        self.in_operator = False
        self.refusal: str | None = None
        made = map(
            functools.partial(symbol, self), ("rows", "tokens", "past"), (_ROWS, _TOKENS, _PAST)
        )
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
        if operator is torch.ops.aten.layer_norm.default:  # Under IPEX it arrives whole.
            given = *args[:5], *(None, None, 1e-5)[len(args) - 2 :]
            return self.__torch_dispatch__(torch.ops.aten.native_layer_norm.default, (), given)[0]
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


class _Symbolic(Recorder):
    sizes: _Sizes
    flow: _Flow
    spare_masks: list[Tensor | None]

    @property
    def layers(self) -> list[Any]:
        self._require_stock()
        return []

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        pass

    def new_mask(self, kind: int) -> Tensor | None:
        return self.spare_masks.pop()

    def compute(self, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        self.flow.require_untainted((query, key, value))
        rows, heads, tokens, _ = query.shape
        return query.new_empty((rows, tokens, heads, value.shape[3]), dtype=value.dtype)

    def _require_stock(self) -> None:
        """Only library code may read the cache, since the symbol cannot stand for an empty one."""
        if not stock.is_running():
            self.sizes.refuse(f"{stock.place()} reads the cache or its length")


class _Cache(_Symbolic):
    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._require_stock()
        return self.sizes.past


class _CrossCache(_Symbolic, CrossRecorder):
    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        self._require_stock()
        return self.past

    def biased(self, bias: Tensor | None) -> Tensor | None:
        """Steps make it for more keys than there are, which only library code is sure to allow."""
        if bias is not None:
            self._require_stock()
        return super().biased(bias)

    def compute_cross(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, bias: Any
    ) -> Tensor:
        self.flow.require_untainted(bias)
        return self.compute(query, key, value)
