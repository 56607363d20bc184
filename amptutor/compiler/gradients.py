"""Adds the backward pass to a colored forward graph, and repeats both for micro-batches."""

import functools
from collections.abc import Mapping

from amptutor.amp.scaler import half_parameters_message
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.replaying import FunctionTaping, replay
from amptutor.compiler.setup import SCALE, Setup
from amptutor.frontend import Tensor, autodiff, tracing
from amptutor.frontend.functions.assembly import cat, stack
from amptutor.frontend.functions.elementwise import add
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.tracing import NodeMetadata, Trace
from amptutor.ir.program import INPUT, STATE
from amptutor.support.errors import GraphError


def differentiate(compilation: Compilation) -> Compilation:
    """The backward walk starts from the loss scale, so the loss itself stays unscaled."""
    program, setup, bindings = compilation.program, compilation.setup, compilation.bindings
    trace = Trace(bindings)
    if setup.scaling is not None:
        trace.known[setup.scaling.scale] = (SCALE, STATE)
        trace.known[setup.scaling.clean_steps] = ("scaler/clean_steps", STATE)
    with tracing.active(trace):
        values = replay(trace, program, {}, run=FunctionTaping(trace, program, setup))
        with trace.inside("scaler" if setup.scaling else "", NodeMetadata("backward")):
            losses = [values[name] for name in program.losses]
            scalars = [loss.reshape(()) if loss.shape else loss for loss in losses]
            loss = functools.reduce(add, scalars)
            scale = setup.scaling.scale if setup.scaling else loss.new_ones(())
            found = autodiff.gradients(loss, trace.lift(scale).to(loss.dtype))
        trained = set(setup.trained)
        gradients = {p._name: g for p, g in found if bindings.tensors.get(p._name) in trained}
        _check_gradients(gradients, setup)
        result = trace.program(
            outputs=[values[name] for name in program.outputs],
            losses=[loss],
            gradients=gradients,
            updates={name: values[new] for name, new in program.updates.items()},
        )
    return compilation.retraced(trace, result)


def _check_gradients(gradients: Mapping[str, Tensor], setup: Setup) -> None:
    if not gradients:
        raise GraphError(
            "The loss depends on none of the optimizer's parameters. Give the optimizer the "
            "parameters of the model that build calls, and check that they are not all frozen."
        )
    half = sorted(name for name, gradient in gradients.items() if gradient.dtype.is_half)
    if half and setup.scaling is not None:
        raise GraphError(half_parameters_message(half))


def accumulate(compilation: Compilation) -> Compilation:
    """Unrolls forward and backward once for each micro-batch, and averages in float32."""
    program, setup, bindings = compilation.program, compilation.setup, compilation.bindings
    steps = setup.accumulation_steps
    if steps * sum(node.is_user_op for node in program.nodes) > tracing.MAX_NODES:
        raise tracing.too_many_ops()
    trace = Trace(bindings)
    batches = {
        node.name: trace.add_input(
            node.name, node.type._replace(shape=(node.shape[0] * steps, *node.shape[1:]))
        )
        for node in program.nodes
        if node.op == INPUT and node.shape
    }
    passes: list[dict[str, Tensor]] = []
    latest: dict[str, Tensor] = {}  # A micro-batch sees the running statistics of the one before.
    totals: dict[str, Tensor] = {}
    with tracing.active(trace), no_grad(), trace.inside("accumulation", NodeMetadata("update")):
        calls = trace.lift(setup.counters.calls)
        for step in range(steps):
            given = {
                n: t[step * len(t) // steps : (step + 1) * len(t) // steps]
                for n, t in batches.items()
            }
            given[calls._name] = calls * steps + step  # Each has its own dropout masks.
            values = replay(trace, program, given | latest, f"#{step}")
            passes.append(values)
            latest = {name: values[new] for name, new in program.updates.items()}
            for name, gradient in program.gradients.items():
                part = values[gradient].to(values[gradient].dtype.compute)
                totals[name] = totals[name] + part if step else part

        def joined(name: str) -> Tensor:
            parts = [values[name] for values in passes]
            return cat(parts) if parts[0].shape else stack(parts)

        result = trace.program(
            outputs=[joined(name) for name in program.outputs],
            losses=[joined(program.losses[0]).mean()],
            gradients={n: (t / steps).to(program.by_name[n].dtype) for n, t in totals.items()},
            updates=latest,
        )
    return compilation.retraced(trace, result)
