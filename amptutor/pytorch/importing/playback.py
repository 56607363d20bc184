"""Plays a recording on our tensors, eagerly or into a trace, in the name of the PyTorch code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from amptutor.amp.control import auto_cast
from amptutor.frontend import Tensor, autodiff, conversion, state, tracing
from amptutor.frontend.custom import custom_op
from amptutor.frontend.grad_mode import enable_grad, no_grad
from amptutor.frontend.writes import Writes
from amptutor.ir import regions
from amptutor.pytorch.importing import aten
from amptutor.pytorch.importing.casting import cast, cast_like
from amptutor.pytorch.importing.exported import (
    CHECKPOINTED,
    CUSTOM_BACKWARD,
    Autocast,
    ExportedCall,
    ExportedOp,
    Name,
    substitute,
)
from amptutor.pytorch.importing.formulas import FORMULAS
from amptutor.pytorch.importing.randomness import RANDOM, DrawRequest
from amptutor.support.source import locate, warn

# In place, these leave a dtype as it is without a cast.
_KEEP_THEIR_DTYPE = ("copy", "fill", "zero", "masked_fill", "write_through", "relu", "dropout")


def look_up(table: Mapping[str, Any], step: ExportedOp) -> Any:
    return table.get(step.op) or table.get(step.name)


@dataclass
class Playback:
    """One run. `state` has the parameters and buffers by path; `path` is the model's own."""

    recording: ExportedCall
    state: Mapping[str, Tensor]
    device: str
    path: str = ""
    without_chance: bool = False  # Each random number is its expected value.
    values: dict[Name, Any] = field(default_factory=dict)
    _regions: dict[Autocast, regions.Region | None] = field(default_factory=dict)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        recording, values = self.recording, self.values
        values |= {name: self.state[path] for name, path in recording.state.items()}
        values |= {name: tensor.to(self.device) for name, tensor in recording.constants.items()}
        values.update(zip(recording.inputs, inputs, strict=True))
        kept = {*recording.outputs, *recording.updates, *recording.updates.values()}
        last_use = {name: step.result for step in recording.steps for name in step.reads}
        for step in recording.steps:
            with self._as_in_pytorch(step):
                values[step.result] = self.play(step)
            for name in set(step.reads) - kept:
                if last_use[name] == step.result:
                    del values[name]
        # A buffer that is returned must not change afterwards.
        outputs = [
            values[n].clone() if n in recording.state else values[n] for n in recording.outputs
        ]
        self.update([(values[name], values[new]) for name, new in recording.updates.items()])
        return outputs

    def update(self, writes: Writes) -> None:
        with no_grad():
            state.write(writes)

    def _enter(self, block: Autocast) -> None:
        """All the ops of one block share one region, so that views can outline it."""
        if block not in self._regions:
            with auto_cast(enable=block.enabled, dtype=block.dtype):
                assert regions.current.region is not None
                self._regions[block] = replace(regions.current.region, source=block.source)
        regions.current.region = self._regions[block]

    @contextmanager
    def _as_in_pytorch(self, step: ExportedOp) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, regions.current, "region", regions.current.region)
            for block in step.regions:
                self._enter(block)
            if not step.has_grad:
                stack.enter_context(no_grad())
            if (trace := tracing.current.trace) is not None:
                metadata = tracing.NodeMetadata(
                    "forward", None, step.source, regions.current.region
                )
                module = ".".join(filter(None, (self.path, step.module)))
                stack.enter_context(trace.inside(module, metadata))
            elif (scope := regions.current.recipe) is not None:
                stack.enter_context(scope.inside_part(step.module))
            yield

    def play(self, step: ExportedOp) -> Any:
        args, kwargs = substitute(step.args, self.values), substitute(step.kwargs, self.values)
        if step.op == CUSTOM_BACKWARD:
            return _with_backward(step, *args)
        if step.op == CHECKPOINTED:
            return _checkpointed(step, *args)
        result = self._compute(step, args, kwargs)
        if not step.writes:
            return result
        # An in-place op keeps the dtype of the tensor that it writes to.
        is_sure = step.name in _KEEP_THEIR_DTYPE or args[0]._is_state
        return result if is_sure and result.dtype is args[0].dtype else cast_like(result, args[0])

    def _compute(self, step: ExportedOp, args: Any, kwargs: Any) -> Any:
        if step.body is not None:
            return self._through_body(step, step.body)
        if step.type is not None and step.name in aten.CONSTANTS:
            array = np.broadcast_to(aten.CONSTANTS[step.name](*args), step.type.shape)
            return conversion.upload(array, step.type.dtype, self.device)
        if step.type is not None and (draw := look_up(RANDOM, step)):
            drawn = draw(DrawRequest(step.type.shape, self.device, self.without_chance), *args)
            return drawn if drawn.dtype is step.type.dtype else cast(drawn, step.type.dtype)
        if self.without_chance and (position := aten.DROPOUT_RATES.get(step.name, 99)) < len(args):
            args = (*args[:position], args[position] // 1, *args[position + 1 :])
        translation = FORMULAS[step.name] if step.is_formula else look_up(aten.TRANSLATIONS, step)
        if translation is None:
            raise NotImplementedError
        return translation(*args, **kwargs)

    def _through_body(self, step: ExportedOp, body: ExportedCall) -> Any:
        inputs = [self.values[name] for name in body.inputs]
        if step.op_class is None:
            inner = Playback(body, {}, self.device, self.path, self.without_chance)
            outputs = inner.run(inputs)
        else:
            op = _one_op(f"aten.{step.name}".replace("::", "."), step.op_class)
            outputs = [op(*inputs, body=body, result=i) for i in range(len(body.outputs))]
        if body.returned is None or isinstance(body.returned, Name):
            return outputs[0]
        given = iter(outputs)
        return tuple(next(given) if isinstance(part, Name) else part for part in body.returned)


def _run_body(*inputs: Tensor, body: ExportedCall, result: int) -> Tensor:
    return Playback(body, {}, "cpu").run(inputs)[result]


def _gradients_of_body(grad: Tensor, *inputs: Tensor, body: ExportedCall, result: int) -> Any:
    leaves = [tensor.detach() for tensor in inputs]
    for leaf in leaves:
        leaf._requires_grad = leaf.dtype.is_floating_point
    with enable_grad():
        output = _run_body(*leaves, body=body, result=result)
    found = autodiff.gradients(output, grad) if output.requires_grad else []
    by_leaf = {id(leaf): gradient for leaf, gradient in found}
    return [by_leaf.get(id(leaf)) for leaf in leaves]


@functools.cache
def _one_op(name: str, op_class: str) -> Callable[..., Tensor]:
    return custom_op(name, _run_body, _gradients_of_body, op_class=op_class)


def _run_backward(grad: Tensor, *tensors: Tensor, body: ExportedCall) -> Any:
    gradients = Playback(body, {}, "cpu").run([grad, *tensors])
    return [None, *gradients, *[None] * (len(tensors) - 1 - len(gradients))]


@functools.cache
def _function_op(name: str) -> Callable[..., Tensor]:
    return custom_op(f"{name}.apply", lambda result, *_, body: result, _run_backward)


def _with_backward(step: ExportedOp, result: Tensor, *others: Tensor) -> Tensor:
    """Hands on the result of an `autograd.Function`, and sends gradients through its backward."""
    assert step.body is not None
    count = len(step.body.outputs)
    result, *saved = (t.detach() if t.requires_grad else t for t in (result, *others[count:]))
    handed_on = _function_op(step.kwargs["of"])(result, *others[:count], *saved, body=step.body)
    return cast_like(handed_on, result)


def _checkpointed(step: ExportedOp, result: Tensor, *inputs: Tensor) -> Tensor:
    if not result.requires_grad or any(tensor.requires_grad for tensor in inputs):
        return result
    text = (
        "No input of this reentrant checkpoint requires grad, so as in PyTorch the parameters "
        f"inside it get no gradient. Pass use_reentrant=False.{locate(step.source)}"
    )
    trace = tracing.current.trace
    (warn if trace is None else trace.warnings.append)(text)
    return result.detach()
