"""Exports an `autograd.Function` with its backward, which `torch.export` would drop.

The backward is traced right after the forward, on a gradient that stands for the real one. Its
steps are later cut out, and become the body of the step that hands on the function's result.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from amptutor.pytorch.importing.exported import (
    CHECKPOINTED,
    CUSTOM_BACKWARD,
    GRADIENT,
    ExportedCall,
    ExportedOp,
)
from amptutor.pytorch.importing.notes import Notes

# The class under `Function`. Its `apply` is reached even by `sign = Sign.apply`, bound long before.
FUNCTION_BASE = torch.autograd.Function.__base__
# PyTorch's own, for backward hooks (which get a warning) and for non-reentrant checkpoints.
_PASS_THROUGH = ("BackwardHookFunction", "_NoopSaveInputs")


class _Context:
    """The `ctx`. It asks for every gradient, since what is frozen may change after the import."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_floating, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant_results: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._constant_results = tensors

    def _ignore(self, *args: Any) -> None:
        pass

    mark_dirty = save_for_forward = set_materialize_grads = _ignore


class _Result(torch.autograd.Function):  # type: ignore[misc]
    """A copy that requires grad if an input does, for the model's code that asks."""

    @staticmethod
    def forward(context: Any, result: Any, *inputs: Any) -> Any:
        return torch.ops.aten.clone(result)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own `apply`, which lies past the one that we replace."""
    inherited: Any = super(FUNCTION_BASE, function)
    return inherited.apply(*args, **kwargs)


def _is_floating(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.is_floating_point())


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _forward(function: Any, context: _Context, args: Any, kwargs: Any) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(context, *args, **kwargs)
    returned = function.forward(*args, **kwargs)
    function.setup_context(context, args, returned)
    return returned


class CustomFunctions:
    """Takes the place of `Function.apply`. With `follows` off, the forward is differentiated."""

    def __init__(self, notes: Notes, follows: bool) -> None:
        self.notes, self.follows = notes, follows
        self.is_used = False

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is _Result:
            return _apply(function, *args)
        if function is CheckpointFunction:
            return self._checkpoint(args[0], args[2:])
        if function.__name__ in _PASS_THROUGH:
            with self.notes.setting("grad_mode", self.notes.has_grad):
                return _apply(function, *args, **kwargs)
        context = _Context(args)
        if not self.notes.has_grad:
            return _forward(function, context, args, kwargs)
        self.is_used = True
        if not self.follows:
            self.notes.caution(
                "calls an autograd.Function whose own backward is not imported, so the gradients "
                "are those of its forward"
            )
            with self.notes.setting("grad_mode", True):
                return _forward(function, context, args, kwargs)
        with torch.no_grad(), self.notes.setting("in_custom_function", True):
            returned = _forward(function, context, args, kwargs)
        results = _as_tuple(returned)
        attached = tuple(
            self._with_backward(function, context, args, results, position)
            if _is_floating(result) and not any(result is t for t in context._constant_results)
            else result
            for position, result in enumerate(results)
        )
        return attached if isinstance(returned, tuple) else attached[0]

    def _checkpoint(self, block: Any, args: Sequence[Any]) -> Any:
        """Computing a block again changes no number, so it runs as if it were called directly."""
        returned, inputs = block(*args), list(filter(torch.is_tensor, args))

        def mark(result: Any) -> Any:
            if not _is_floating(result):
                return result
            with self.notes.step(CHECKPOINTED, [result, *inputs]):
                return torch.ops.aten.clone(result)

        return tuple(map(mark, returned)) if isinstance(returned, tuple) else mark(returned)

    def _with_backward(
        self, function: Any, context: _Context, args: Any, results: Sequence[Any], position: int
    ) -> Any:
        """Each result has its own pass through the backward, with zeros for the others."""
        result = results[position]
        with torch.no_grad():
            with self.notes.step(GRADIENT, []):
                gradient = torch.ops.aten.zeros_like(result)
            given = [
                gradient if i == position else torch.zeros_like(r) if torch.is_tensor(r) else None
                for i, r in enumerate(results)
            ]
            found = zip(args, _as_tuple(function.backward(context, *given)), strict=False)
        pairs = [(x, grad) for x, grad in found if _is_floating(x) and grad is not None]
        inputs, gradients = [x for x, _ in pairs], [grad for _, grad in pairs]
        with self.notes.step(CUSTOM_BACKWARD, [result, *inputs, *gradients], of=function.__name__):
            return _Result.apply(result, *inputs)


def cut_out_backwards(recording: ExportedCall) -> None:
    """Afterwards such a step's arguments are its result, its inputs, and all else that is read."""
    steps: list[ExportedOp] = []
    starts: list[int] = []
    for step in recording.steps:
        if step.op == GRADIENT:
            starts.append(len(steps))
        elif step.op == CUSTOM_BACKWARD:
            start, count = starts.pop(), len(step.args) // 2
            (gradient, *inner), steps = steps[start:], steps[:start]
            given, outputs = step.args[: 1 + count], list(step.args[1 + count :])
            known = {*given, gradient.result, *(each.result for each in inner)}
            read = [*(name for each in inner for name in each.reads), *outputs]
            args = (*given, *dict.fromkeys(name for name in read if name not in known))
            inner = [replace(each, regions=()) for each in inner]
            body = ExportedCall(inputs=[gradient.result, *args], steps=inner, outputs=outputs)
            step = replace(step, args=args, body=body)
        steps.append(step)
    recording.steps = steps
