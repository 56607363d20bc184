"""`use_recipe`: a recipe for the linear layers that run in a `with` block."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from amptutor.amp.policy import enclosing_paths
from amptutor.amp.recipes.operands import WIDE_LINEAR, LayerCall, second_order_message
from amptutor.amp.recipes.recipe import (
    Recipe,
    as_recipe,
    excluding_entries,
    no_effect_message,
    unmatched_message,
)
from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor, conversion, creation, tracing
from amptutor.frontend.dispatch import apply, auto_cast_inputs
from amptutor.frontend.function import Function
from amptutor.frontend.grad_mode import Function as Decorated
from amptutor.frontend.grad_mode import decorate, is_grad_enabled
from amptutor.ir import regions
from amptutor.ir.lowering import lower_alone
from amptutor.ir.op import Call, dtype_mismatch
from amptutor.ops import linear_algebra, quantizing
from amptutor.support.source import locate, warn

# By the id of a module or a weight, for as long as that lives: a block is new in each step.
_histories: dict[int, dict[object, Tensor]] = {}


class _Layer:
    """One call of a linear layer. Its amax histories are those that `owner` has for `key`."""

    def __init__(self, recipe: Recipe, path: str, owner: object, key: object) -> None:
        self.call, self.path = LayerCall(recipe, self._history), path
        self._owner, self._key = owner, (key, recipe.history_length)
        self._recorded: set[str] = set()

    def _kept(self) -> dict[object, Tensor]:
        if self._owner is None:
            warn(
                "Delayed scaling has nowhere to keep this layer's history, so its scale stays 1. "
                "Call it inside a module, or with a weight that is not computed."
            )
            return {}
        if id(self._owner) not in _histories:
            weakref.finalize(self._owner, _histories.pop, id(self._owner))
        return _histories.setdefault(id(self._owner), {})

    def _history(self, tensor: str, x: Tensor) -> Tensor:
        kept = self._kept().get((tensor, self._key))
        if kept is None:
            return creation.zeros(self.call.recipe.history_length, device=x.device)
        return kept.to(x.device)

    def record_amaxes(self) -> None:
        for tensor, (_, x) in self.call.measured.items():
            if tensor not in self._recorded:
                history = apply(quantizing.record_amax, x=x, history=self._history(tensor, x))
                self._kept()[tensor, self._key] = history
                self._recorded.add(tensor)


class QuantizedLinear(Function):
    """The three matmuls, each on its own quantized operands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: _Layer) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.layer, operand = layer, layer.call.operand
        with tracing.outside_regions():
            operands = {"x": operand("input", x), "weight": operand("weight", weight)}
            layer.record_amaxes()
            return apply(WIDE_LINEAR, **operands, bias=bias, dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, weight, bias) = ctx.layer, ctx.saved_tensors
        if is_grad_enabled():
            raise RuntimeError(second_order_message(layer.path or "this linear layer") + locate())

        def gradient(role: str, of: Tensor, **operands: Tensor) -> Tensor:
            op = linear_algebra.linear.gradient_ops[role].op
            return apply(op, **operands, input_shape=of.shape, input_dtype=of.dtype)

        operand = layer.call.operand
        found: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0]:
            left = operand("grad_output", grad)
            found[0] = gradient("x", x, grad=left, weight=operand("weight_for_grad_input", weight))
        if ctx.needs_input_grad[1]:
            left = operand("grad_output_for_grad_weight", grad)
            found[1] = gradient("weight", weight, grad=left, x=operand("input_for_grad_weight", x))
        if bias is not None and ctx.needs_input_grad[2]:
            found[2] = gradient("bias", bias, grad=grad)
        layer.record_amaxes()
        return tuple(found)


class _ModelCall:
    """Follows a call of an outermost module, to give its layers the names that a graph would."""

    def __init__(self, model: Any) -> None:
        self.paths = {id(module): path for path, module in model.named_modules("model")}
        self.module = model  # the innermost one that is running
        self.part = ""  # the path within it, if that is a model imported from PyTorch
        self.linear_calls: Counter[str] = Counter()  # by path


@dataclass
class _Scope:
    """One entry into a block."""

    recipe: Recipe | None
    model_call: _ModelCall | None
    # For the warnings at its end:
    layers: dict[str, None] = field(default_factory=dict)  # the paths of those that ran
    matched: set[str] = field(default_factory=set)  # the entries of `exclude`
    quantized: set[tuple[Recipe, DType]] = field(default_factory=set)

    def run_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self.model_call
        self.model_call = model_call = outer or _ModelCall(module)
        caller = model_call.module
        if id(module) in model_call.paths:  # Any other counts as a part of its caller.
            model_call.module = module
        try:
            return module.forward(*args, **kwargs)
        finally:
            model_call.module, self.model_call = caller, outer

    @contextmanager
    def inside_part(self, part: str) -> Iterator[None]:
        if (model_call := self.model_call) is None:
            yield
            return
        outer, model_call.part = model_call.part, part
        try:
            yield
        finally:
            model_call.part = outer

    def _next_layer(self) -> tuple[Any, str, tuple[str, int]]:
        """The running module, the layer's path, and which of that module's linear calls it is."""
        if (model_call := self.model_call) is None:
            return None, "", ("", 0)
        module, part = model_call.module, model_call.part
        path = ".".join(filter(None, (model_call.paths[id(module)], part)))
        number = model_call.linear_calls[path]
        model_call.linear_calls[path] += 1
        self.layers[path] = None
        return module, path, (part, number)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        plain = partial(apply, linear_algebra.linear, x=x, weight=weight, bias=bias)
        if tracing.current.trace is not None:  # The compiler will quantize it.
            return plain(recipe=self.recipe)
        module, path, (part, number) = self._next_layer()
        if self.recipe is None:
            return plain()
        paths = [f"{path}/linear_{number}", *enclosing_paths(path)]
        if entries := excluding_entries(self.recipe, paths):
            self.matched |= entries
            return plain()

        device = next((t.device for t in (x, weight, bias) if isinstance(t, Tensor)), None)
        given = [conversion.as_tensor(t, device) for t in (x, weight, bias) if t is not None]
        if (inputs := _after_auto_cast(given)) is None:
            return plain()  # It raises the op's own error.
        self.quantized.add((self.recipe, inputs[0].dtype))
        owner = given[1] if module is None and given[1].is_leaf else module
        layer = _Layer(self.recipe, path, owner, (part, number))
        bias = None if bias is None else inputs[2]
        result: Tensor = QuantizedLinear.apply(inputs[0], inputs[1], bias, layer)
        return result

    def warn_of_idle_settings(self, recipe: Recipe) -> None:
        for entry in recipe.exclude:
            if entry not in self.matched and (self.layers or self.quantized):
                warn(unmatched_message(entry, self.layers))
        # Within a model, a block may well go around each of its parts, linear or not.
        if self.model_call is None and (message := no_effect_message(self.quantized)):
            warn(message)


def _after_auto_cast(given: list[Tensor]) -> Sequence[Tensor] | None:
    """The input, the weight and any bias as `linear` would get them. None if it refuses them."""
    roles = ("x", "weight", "bias")[: len(given)]
    attributes = () if "bias" in roles else (("bias", None),)
    call = Call(linear_algebra.linear, roles, tuple(each._type for each in given), attributes)
    call, inputs = auto_cast_inputs(call, given)
    try:
        lower_alone(call)
    except (TypeError, ValueError):
        return None
    return None if dtype_mismatch(call) else inputs


class use_recipe:
    """Quantizes the linear layers in a `with` block, and later their backward pass.

    `recipe` is a `Recipe`, a preset's name, or None to leave the block's layers as they are. It is
    also a decorator, and inside `build` it overrides the graph's own recipe.
    """

    def __init__(self, recipe: Recipe | str | None) -> None:
        if callable(recipe):
            raise TypeError("use_recipe needs a recipe as a decorator too: @use_recipe('mxfp8').")
        self._recipe = as_recipe(recipe)
        self._open: dict[int, list[tuple[_Scope, regions.RecipeScope | None]]] = {}  # by thread

    def __enter__(self) -> Self:
        outer = regions.current.recipe
        scope = _Scope(self._recipe, outer.model_call if isinstance(outer, _Scope) else None)
        self._open.setdefault(threading.get_ident(), []).append((scope, outer))
        regions.current.recipe = scope
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        scope, regions.current.recipe = self._open[threading.get_ident()].pop()
        if kind is None and self._recipe is not None and tracing.current.trace is None:
            scope.warn_of_idle_settings(self._recipe)

    def __call__(self, function: Decorated) -> Decorated:
        return decorate(function, self)
