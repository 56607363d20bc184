"""`use_recipe`: a recipe for the linear layers that run in a `with` block."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from amptutor.amp.recipes.operands import WIDE_LINEAR, LayerCall, second_order_message
from amptutor.amp.recipes.recipe import Recipe, as_recipe, excluding_entries, unmatched_message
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
    """One call of a linear layer. Its amax histories are those of `owner`'s call `number`."""

    def __init__(self, recipe: Recipe, path: str, owner: object, number: int) -> None:
        self.call, self.path = LayerCall(recipe, self._history), path
        self._owner, self._key = owner, (number, recipe.history_length)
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

    def _history(self, tensor: str, x: Tensor, quantizer: object = None) -> Tensor:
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
            left, right = (
                operand("grad_output", grad),
                operand("weight_for_grad_input", weight),
            )
            found[0] = gradient("x", x, grad=left, weight=right)
        if ctx.needs_input_grad[1]:
            left = operand("grad_output_for_grad_weight", grad)
            found[1] = gradient("weight", weight, grad=left, x=operand("input_for_grad_weight", x))
        if bias is not None and ctx.needs_input_grad[2]:
            found[2] = gradient("bias", bias, grad=grad)
        layer.record_amaxes()
        return tuple(found)


@dataclass
class _Scope:
    """One entry into a block. It follows the modules that are called, to know their paths."""

    recipe: Recipe | None
    paths: dict[int, str] = field(default_factory=dict)
    # The modules that are running, each with its path and the linear layers that it has called.
    running: list[tuple[Any, str, Counter[str]]] = field(default_factory=list)
    layers: dict[str, None] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)

    def run_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.running:
            self.paths = {id(each): path for path, each in module.named_modules("model")}
        path = self.paths.get(id(module)) or self.running[-1][1]
        self.running.append((module, path, Counter()))
        try:
            return module.forward(*args, **kwargs)
        finally:
            self.running.pop()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        op, recipe = linear_algebra.linear, self.recipe
        if tracing.current.trace is not None:
            return apply(op, x=x, weight=weight, bias=bias, recipe=recipe)
        module, path, calls = self.running[-1] if self.running else (None, "", Counter())
        number = calls["linear"]
        calls["linear"] += 1
        self.layers[path] = None
        parts = path.split(".")
        paths = [f"{path}/linear_{number}", *(".".join(parts[: i + 1]) for i in range(len(parts)))]
        entries = excluding_entries(recipe, paths) if recipe else set()
        self.matched |= entries
        if recipe is None or entries:
            return apply(op, x=x, weight=weight, bias=bias)

        device = next((t.device for t in (x, weight, bias) if isinstance(t, Tensor)), None)
        given = [conversion.as_tensor(t, device) for t in (x, weight, bias) if t is not None]
        roles, attributes = (
            ("x", "weight", "bias")[: len(given)],
            (("bias", None),) * (bias is None),
        )
        call = Call(op, roles, tuple(tensor._type for tensor in given), attributes)
        call, inputs = auto_cast_inputs(call, given)
        try:
            is_valid = lower_alone(call) and not dtype_mismatch(call)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:  # This raises the op's own error.
            return apply(op, x=x, weight=weight, bias=bias)
        owner = module if module is not None or not given[1].is_leaf else given[1]
        layer = _Layer(recipe, path, owner, number)
        result: Tensor = QuantizedLinear.apply(*inputs, *[None] * (bias is None), layer)
        return result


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
        scope, outer = _Scope(self._recipe), regions.current.recipe
        if isinstance(outer, _Scope):
            scope.paths, scope.running = outer.paths, outer.running
        self._open.setdefault(threading.get_ident(), []).append((scope, outer))
        regions.current.recipe = scope
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        scope, regions.current.recipe = self._open[threading.get_ident()].pop()
        if kind is None and self._recipe is not None and scope.layers:
            for entry in self._recipe.exclude:
                if entry not in scope.matched:
                    warn(unmatched_message(entry, scope.layers))

    def __call__(self, function: Decorated) -> Decorated:
        return decorate(function, self)
