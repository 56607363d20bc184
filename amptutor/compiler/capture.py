"""The first stage: runs the user's `build` on tracers, and writes down its ops."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from amptutor.compiler.compilation import Compilation
from amptutor.compiler.setup import Setup
from amptutor.formats.dtypes import DType, TensorType
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.dispatch import apply
from amptutor.frontend.grad_mode import enable_grad
from amptutor.ir.program import Program
from amptutor.ir.verify import verify
from amptutor.ops import casts
from amptutor.support.errors import GraphError
from amptutor.support.pytree import TreeSpec, flatten, leaf_paths, static_values, unflatten


def capture(
    build: Callable[..., Any],
    setup: Setup,
    arguments: TreeSpec,
    input_types: Sequence[TensorType],
    trace: tracing.Trace,
) -> Compilation:
    """`arguments` is the pytree of `(args, kwargs)`. With accumulation, one micro-batch."""
    names = _input_names(build, arguments)
    if setup.optimizers and setup.accumulation_steps > 1:
        input_types = _micro_batch(names, input_types, setup.accumulation_steps)
    with tracing.active(trace), enable_grad():
        inputs = (trace.add_input(n, kind) for n, kind in zip(names, input_types, strict=True))
        args, kwargs = unflatten(arguments, iter(list(inputs)))
        returned: list[Tensor] = []
        result = flatten(
            build(*args, **kwargs), lambda v: v if isinstance(v, Tensor) else None, returned
        )
        _check_result(result, setup, trace)

        exits: dict[str, Tensor] = {}

        def leave(tensor: Tensor) -> Tensor:
            tensor = trace.lift(tensor)
            if tensor._name not in exits:
                exits[tensor._name] = apply(casts.output, x=tensor)
            return exits[tensor._name]

        program = trace.program(
            outputs=[leave(tensor) for tensor in returned],
            losses=[leave(loss) for loss in trace.losses],
            updates={name: leave(value) for name, value in trace.updates.items()},
        )
    verify(program, "trace")
    warnings = (*_idle_parts(setup, program), *_computed_outside(trace.bindings))
    warnings += tuple(dict.fromkeys(trace.warnings))
    return Compilation(setup, trace.bindings, program, result, warnings)


def _input_names(build: Callable[..., Any], arguments: TreeSpec) -> list[str]:
    (_, _, positional), (_, keywords, by_keyword) = arguments[2]
    signature = inspect.signature(build)
    try:
        signature.bind(*positional, **dict(zip(keywords, by_keyword, strict=True)))
    except TypeError as error:
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        parameters = ", ".join(map(str, bare))
        raise TypeError(f"A graph takes the arguments of build({parameters}): {error}.") from None
    named = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    labels = [named[i] if i < len(named) else f"input_{i}" for i in range(len(positional))]
    pairs = zip([*labels, *keywords], [*positional, *by_keyword], strict=True)
    return [path for label, spec in pairs for path in leaf_paths(spec, label)]


def _micro_batch(names: list[str], types: Sequence[TensorType], steps: int) -> list[TensorType]:
    for name, (shape, _) in zip(names, types, strict=True):
        if shape and shape[0] % steps:
            raise ValueError(
                f"Gradient accumulation splits each batch into {steps} equal parts, but {name} has "
                f"{shape[0]} rows. Use a batch size that is a multiple of {steps}."
            )
    return [TensorType((s[0] // steps, *s[1:]) if s else s, dtype) for s, dtype in types]


def _check_result(result: TreeSpec, setup: Setup, trace: tracing.Trace) -> None:
    for value in static_values(result):
        if not issubclass(type(value), int | float | str | DType | None):
            raise GraphError(
                f"build returned a {type(value).__name__}. "
                "Return tensors, alone or in tuples, lists, dicts and dataclasses."
            )
    trained = set(setup.trained)
    for name in trace.updates:
        if trace.nodes[name].requires_grad and trace.bindings.tensors[name] in trained:
            raise GraphError(
                f"build writes to {name}, which the optimizer also updates, so one of the two "
                "would be lost. Write to it between calls of the graph, or compute the changed "
                "weight in forward without storing it."
            )
    if setup.optimizers and not trace.losses:
        raise GraphError(
            "This graph has an optimizer, but build never calls backward. "
            "Call loss.backward() in build, or leave out add_optimizer for inference."
        )


def _computed_outside(bindings: tracing.Bindings) -> list[str]:
    """Such as `self.tied = self.weight.T` in `__init__`, which in PyTorch is a view."""
    return [
        f"build uses {name} ({tensor._type}), which was computed from trainable tensors outside "
        "build. It is a constant: it does not follow them, and passes no gradient to them. "
        "Compute it in forward or build, or store its .detach() if a constant is meant."
        for name, tensor in bindings.tensors.items()
        if not tensor.is_leaf
    ]


def _idle_parts(setup: Setup, program: Program) -> list[str]:
    """What only a training graph would use."""
    idle = {
        "The gradient scaler": setup.scaling is not None,
        "loss.backward()": bool(program.losses),
        "Gradient accumulation": setup.accumulation_steps > 1,
        "enable_data_parallel": setup.place is not None,
    }
    return [
        f"{part} has no effect, because this graph has no optimizer. Call add_optimizer to train."
        for part, is_there in idle.items()
        if is_there and not setup.optimizers
    ]
