"""`autograd.Function`: the user's own forward and backward, as PyTorch has them.

Eager code calls `backward` during the walk. Inside `build`, `forward` is traced like any other
code, so each of its ops is colored; `backward` is traced right after it, and set aside.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from amptutor.formats.dtypes import DType, Shape
from amptutor.frontend import autodiff, creation, function_tracing, tape, tracing
from amptutor.frontend.grad_mode import is_grad_enabled, no_grad
from amptutor.frontend.tensor import Tensor
from amptutor.ir.regions import Region
from amptutor.kernels.strides import broadcast_shapes
from amptutor.support.source import locate, warn


class FunctionCtx:
    """Carries values from `forward` to `backward`. It takes any attribute."""

    def __init__(self, name: str, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._name = name
        self._saved: list[Tensor | None] | None = []
        self._non_differentiable: list[Tensor] = []
        self._materializes = True
        # For `custom_fwd` and `custom_bwd`.
        self._is_recorded = is_grad_enabled()
        self._has_custom_fwd = False
        self._region: Region | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors, which `backward` finds in `saved_tensors`."""
        for tensor in tensors:
            if not isinstance(tensor, Tensor | None):
                raise TypeError(
                    f"save_for_backward takes tensors and None, but got {type(tensor).__name__}. "
                    f"Keep other values in attributes, such as ctx.alpha.{locate()}"
                )
        self._saved = [None if tensor is None else _present(tensor) for tensor in tensors]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise autodiff.freed_error(self._name)
        return tuple(self._saved)

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """These outputs will not require grad."""
        self._non_differentiable += outputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, eager code gets None in place of zeros for an output that is not used."""
        self._materializes = value


def _present(tensor: Tensor) -> Tensor:
    """A parameter or a buffer may be written to before `backward` runs."""
    if tracing.current.trace is not None:
        return tracing.current.trace.lift(tensor)
    return tape.with_history(tensor, tape.target_of(tensor)) if tensor._is_state else tensor


class Function:
    """Subclass it with the static methods `forward` and `backward`, and call `apply`.

    `forward(ctx, *args)` returns a tensor or a tuple. `backward(ctx, *grads)` gets a gradient for
    each output, and returns one for each argument: None where there is none. If the class has
    `setup_context(ctx, inputs, output)`, then `forward` takes no `ctx`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"Call {type(self).__name__}.apply(...), and make no instance.{locate()}")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("An autograd.Function needs a static method `forward`.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("This autograd.Function's forward takes `ctx` itself.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("To be differentiated, an autograd.Function needs `backward`.")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward` without recording its ops. Gradients pass through `backward` instead."""
        trace = tracing.current.trace
        inputs = [a if isinstance(a, Tensor) else None for a in args]
        if trace is not None:
            inputs = [None if tensor is None else trace.lift(tensor) for tensor in inputs]
        sources = [None if tensor is None else tape.target_of(tensor) for tensor in inputs]
        ctx = FunctionCtx(cls.__name__, tuple(source is not None for source in sources))
        first_node = len(trace.nodes) if trace else 0
        with no_grad():
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(ctx, *args)
            else:
                cls.setup_context(ctx, args, returned := cls.forward(*args))
        if not (is_grad_enabled() and any(ctx.needs_input_grad)):
            return _packed([_detached(value) for value in _listed(returned)], returned)

        outputs = _listed(returned)
        application = _Application(cls, ctx, inputs, outputs)
        results = {i: _present(outputs[i]) for i in application.differentiable}
        if trace is None:
            entry = tape.FunctionEntry(sources, None, application.backward_eagerly)
            results = {i: _as_output(entry, i, value) for i, value in results.items()}
        else:
            results = function_tracing.attach(
                trace, cls.__name__, first_node, inputs, results, application.backward
            )
        return _packed([results.get(i, _detached(v)) for i, v in enumerate(outputs)], returned)


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]


def _packed(values: list[Any], like: Any) -> Any:
    return tuple(values) if isinstance(like, tuple) else values[0]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _as_output(entry: tape.FunctionEntry, index: int, value: Tensor) -> Tensor:
    return tape.with_history(value, tape.OutputEntry([entry], None, index))


class _Kind(NamedTuple):
    """What a gradient for some tensor must be like."""

    shape: Shape
    dtype: DType
    device: str


def _kind_of(value: object) -> _Kind | None:
    return _Kind(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


class _Application:
    """What is known of one call, after its `forward`. It holds no input and no output."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Any],
    ) -> None:
        self._function, self._ctx = function, ctx
        self._inputs, self._outputs = [*map(_kind_of, inputs)], [*map(_kind_of, outputs)]
        marked, ctx._non_differentiable = set(ctx._non_differentiable), []
        self.differentiable = [
            index
            for index, value in enumerate(outputs)
            if isinstance(value, Tensor) and value.is_floating_point() and value not in marked
        ]
        given = {id(tensor) for tensor in inputs}
        index_of = {id(outputs[i]): i for i in self.differentiable if id(outputs[i]) not in given}
        saved = ctx._saved or []
        # From a place in `saved_tensors` to the number of the output that is saved there.
        self._saved_outputs = {
            at: index_of[id(t)] for at, t in enumerate(saved) if id(t) in index_of
        }
        # What forward computed has no history, so a second-order gradient takes it as constant.
        self._has_intermediates = any(
            isinstance(tensor, Tensor)
            and tensor.is_floating_point()
            and not (tensor.requires_grad or id(tensor) in given or id(tensor) in index_of)
            for tensor in (*saved, *(v for k, v in vars(ctx).items() if not k.startswith("_")))
        )

    def backward_eagerly(
        self, entry: tape.FunctionEntry, arrived: Mapping[int, Tensor], keep: bool
    ) -> list[Tensor | None]:
        gradients, doubt = self.backward(arrived, partial(_as_output, entry))
        if doubt and is_grad_enabled():
            warn(doubt)
        if self._ctx._saved and not keep:
            self._ctx._saved = None
        return [
            None if gradient is None or kind is None else gradient.to(kind.device, kind.dtype)
            for gradient, kind in zip(gradients, self._inputs, strict=True)
        ]

    def backward(
        self, arrived: Mapping[int, Tensor], as_output: function_tracing.AsOutput
    ) -> tuple[list[Tensor | None], str]:
        """The gradient of each argument, and why its own gradient may be incomplete, if it may."""
        ctx, name, saved = self._ctx, self._ctx._name, self._ctx._saved
        grads = [arrived.get(index) for index in range(len(self._outputs))]
        for index, kind in enumerate(self._outputs):
            if grads[index] is None and kind is not None and ctx._materializes:
                grads[index] = creation.zeros(kind.shape, dtype=kind.dtype, device=kind.device)
        if saved is not None:  # A second-order gradient must find its way through saved outputs.
            ctx._saved = list(saved)
            for at, index in self._saved_outputs.items():
                ctx._saved[at] = as_output(index, cast(Tensor, saved[at]))
        try:
            returned = self._function.backward(ctx, *grads)
        finally:
            ctx._saved = saved
        doubt = (
            f"{name}.backward reads a tensor that its forward computed, and that has no history: "
            "second-order gradients treat it as a constant. If it is not one, save the inputs or "
            "the outputs with save_for_backward, and compute it from them in backward."
        )
        return self._matched(returned), doubt if self._has_intermediates else ""

    def _matched(self, returned: Any) -> list[Tensor | None]:
        name, count = self._ctx._name, len(self._inputs)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) < count or any(extra is not None for extra in gradients[count:]):
            raise RuntimeError(
                f"{name}.backward must return a gradient for each of the {count} arguments of "
                f"apply, None for one that has none, but returned {len(gradients)}.{locate()}"
            )
        matched: list[Tensor | None] = []
        for position, (gradient, kind) in enumerate(zip(gradients, self._inputs, strict=False)):
            if gradient is not None and kind is None:
                raise RuntimeError(
                    f"{name}.backward must return None for argument {position}, which is no "
                    f"tensor.{locate()}"
                )
            is_needed = gradient is not None and self._ctx.needs_input_grad[position]
            matched.append(_summed(name, position, gradient, kind) if kind and is_needed else None)
        return matched


def sums_to(shape: Shape, target: Shape) -> bool:
    """Whether `shape` is what `target` becomes by broadcasting."""
    try:
        return broadcast_shapes(shape, target) == shape
    except ValueError:
        return False


def _summed(name: str, position: int, gradient: Any, kind: _Kind) -> Tensor:
    if not isinstance(gradient, Tensor) or not sums_to(gradient.shape, kind.shape):
        got = f"shape {gradient.shape}" if isinstance(gradient, Tensor) else type(gradient).__name__
        raise RuntimeError(
            f"{name}.backward must return a tensor of shape {kind.shape} for argument {position}, "
            f"but returned {got}.{locate()}"
        )
    if gradient.shape == kind.shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(kind.shape)) + kind.shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(kind.shape)
