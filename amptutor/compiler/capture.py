"""The first pass: runs the user's `build` on stand-ins, and writes down its ops."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from amptutor.compiler.setup import Setup
from amptutor.compiler.structure import Structure, flatten, leaf_paths, static_values, unflatten
from amptutor.core.dtypes import DType, TensorType
from amptutor.core.errors import GraphError
from amptutor.core.grad_mode import enable_grad
from amptutor.core.program import Program
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.dispatch import apply
from amptutor.ops import casts


def capture(
    build: Callable[..., Any],
    setup: Setup,
    arguments: Structure,
    input_types: Sequence[TensorType],
    bindings: tracing.Bindings,
) -> tuple[Program, Structure]:
    """`arguments` is the structure of `(args, kwargs)`. With accumulation, one micro-batch."""
    trace = tracing.Trace(bindings)
    names = _input_names(build, arguments)
    if setup.optimizations and setup.accumulation_steps > 1:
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
    return program, result


def _input_names(build: Callable[..., Any], arguments: Structure) -> list[str]:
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
    return [path for label, structure in pairs for path in leaf_paths(structure, label)]


def _micro_batch(names: list[str], types: Sequence[TensorType], steps: int) -> list[TensorType]:
    for name, (shape, _) in zip(names, types, strict=True):
        if shape and shape[0] % steps:
            raise ValueError(
                f"Gradient accumulation splits each batch into {steps} equal parts, but {name} has "
                f"{shape[0]} rows. Use a batch size that is a multiple of {steps}."
            )
    return [TensorType((s[0] // steps, *s[1:]) if s else s, dtype) for s, dtype in types]


def _check_result(result: Structure, setup: Setup, trace: tracing.Trace) -> None:
    for value in static_values(result):
        if not isinstance(value, int | float | str | DType | None):
            raise GraphError(
                f"build returned a {type(value).__name__}. "
                "Return tensors, alone or in tuples, lists and dicts."
            )
    trained = set(setup.trained)
    for name in trace.updates:
        if trace.nodes[name].requires_grad and trace.bindings.tensors[name] in trained:
            raise GraphError(
                f"build writes to {name}, which the optimizer also updates, so one of the two "
                "would be lost. Write to it between calls of the graph, or compute the changed "
                "weight in forward without storing it."
            )
    if setup.optimizations and not trace.losses:
        raise GraphError(
            "This graph has an optimizer, but build never calls backward. "
            "Call loss.backward() in build, or leave out add_optimizer for inference."
        )
