"""Tracers that `build` has left in the model's attributes, or in a function's cache."""

import gc

from amptutor.frontend import Tensor, tracing
from amptutor.frontend.dispatch import dispatch
from amptutor.frontend.grad_mode import no_grad
from amptutor.ir.program import INPUT, Program, drop_dead_nodes


def tracers_in_cache(function: object) -> list[Tensor]:
    """`functools.lru_cache` shows its results to nobody but the garbage collector."""
    found, waiting, seen = [], gc.get_referents(function), set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor) and value._trace is not None:
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            waiting += value.values() if isinstance(value, dict) else value
    return found


def give_values(tracer: Tensor, key: tuple[Tensor, ...]) -> None:
    """Makes a leftover tracer real if no input and no random number went into it.

    So a table that `forward` makes on first use is there afterwards, as in eager code.
    """
    if (trace := tracer._trace) is None:
        return
    program = drop_dead_nodes(Program(tuple(trace.nodes.values()), outputs=(tracer._name,)))
    used = [
        node for node in program.nodes if node.name == tracer._name or program.consumers[node.name]
    ]
    if any(node.op == INPUT or trace.tensors.get(node.name) in set(key) for node in used):
        return
    values: dict[str, Tensor] = {}
    with tracing.active(None), no_grad():
        for node in used:
            if node.definition is None:
                values[node.name] = trace.tensors[node.name].detach().to(tracer.device)
            else:
                inputs = [values[name] for name in node.inputs]
                values[node.name] = dispatch(node.definition, node.roles, inputs, node.attributes)
    tracer._set_up(tracer._type, tracer._backend, values[tracer._name]._array_on(tracer._backend))
