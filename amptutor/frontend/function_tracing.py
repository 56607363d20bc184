"""An `autograd.Function` inside `build`: its backward as a list of nodes that is set aside.

Each output passes through one more op, which computes nothing. That op holds the list, and has as
its inputs all that the list reads, so that pruning keeps them and coloring leaves them as they are.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from amptutor.frontend.backward import GRAD_PLACEHOLDER, never_lowered
from amptutor.frontend.dispatch import apply
from amptutor.frontend.tensor import Tensor
from amptutor.frontend.tracing import Trace, outside_regions
from amptutor.ir.op import Op, Trait
from amptutor.ir.program import INPUT, Node
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

# Gives a saved output, by its number, the history that it has outside the function.
AsOutput = Callable[[int, Tensor], Tensor]
# From the outputs' gradients to the arguments', and a warning for a second-order gradient, if any.
Backward = Callable[[Mapping[int, Tensor], AsOutput], tuple[list[Tensor | None], str]]


@dataclass(eq=False, repr=False)
class TracedBackward:
    name: str
    forward: list[Node]
    nodes: list[Node] = field(default_factory=list)
    incoming: dict[int, Node] = field(default_factory=dict)  # the gradients, by output
    saved_outputs: dict[str, tuple[int, str]] = field(default_factory=dict)  # number and value
    constants: list[str] = field(default_factory=list)  # what it reads of the forward pass
    results: list[str | None] = field(default_factory=list)  # for each of the op's `tensors`
    # These only matter to a graph that needs the gradient, or the gradient's gradient.
    error: Exception | None = None
    doubt: str = ""
    applies_a_function: bool = False


class _Current(threading.local):
    backward: TracedBackward | None = None


_current = _Current()


def traced_backward(node: Node) -> TracedBackward | None:
    """Of the function whose output this node is."""
    found = dict(node.attributes).get("backward")
    return found if isinstance(found, TracedBackward) else None


def attach(
    trace: Trace,
    name: str,
    first_node: int,
    inputs: Sequence[Tensor | None],
    outputs: Mapping[int, Tensor],
    backward: Backward,
) -> dict[int, Tensor]:
    """The outputs, tied to `backward`. The function's ops begin at node number `first_node`."""
    if _current.backward is not None:  # A function may apply itself in its backward, without end.
        _current.backward.applies_a_function = True
        return {index: output.detach() for index, output in outputs.items()}
    trainable = {i: t for i, t in enumerate(inputs) if t is not None and t.requires_grad}
    traced = TracedBackward(name, _nodes_from(trace, first_node))
    _set_aside(trace, traced, outputs, backward, list(trainable))
    op = Op(
        f"{name}.apply",
        lambda x, **others: x,
        {"tensors": lambda grad, constants=(): never_lowered(grad)},
        op_class="clear",
        dtype=lambda call: call.types[0].dtype,
        never_cast=("tensors", "constants"),
        traits=Trait.ALIAS,
    )
    constants = [trace.value(constant) for constant in traced.constants]
    shared = {"tensors": [*trainable.values()], "constants": constants, "backward": traced}
    return {index: apply(op, x=value, index=index, **shared) for index, value in outputs.items()}


def _nodes_from(trace: Trace, start: int) -> list[Node]:
    return list(itertools.islice(reversed(trace.nodes.values()), len(trace.nodes) - start))[::-1]


def _set_aside(
    trace: Trace,
    traced: TracedBackward,
    outputs: Mapping[int, Tensor],
    backward: Backward,
    trainable: Sequence[int],
) -> None:
    """Traces `backward` in place, where it can read any tracer, and then cuts its nodes out."""
    start, updates, losses = len(trace.nodes), dict(trace.updates), len(trace.losses)

    def stand_for(value: Tensor) -> Tensor:
        node = Node(trace._numbered("gradient"), INPUT, value._type, requires_grad=True)
        trace.nodes[node.name] = node
        tracer = trace.value(node.name)
        tracer._requires_grad = True
        return tracer

    def as_output(index: int, value: Tensor) -> Tensor:
        tracer = stand_for(value)
        traced.saved_outputs[tracer._name] = (index, value._name)
        return tracer

    _current.backward = traced
    try:
        # Under a module path of their own, these nodes use up no name of the forward pass.
        with trace.inside(f"{trace.module}.backward"), outside_regions():
            incoming = {index: stand_for(value) for index, value in outputs.items()}
            traced.incoming = {i: trace.nodes[tracer._name] for i, tracer in incoming.items()}
            gradients, traced.doubt = backward(incoming, as_output)
            wanted = (gradients[position] for position in trainable)
            traced.results = [None if g is None else trace.lift(g)._name for g in wanted]
    except Exception as error:
        traced.error = error
    finally:
        _current.backward = None
    for node in _nodes_from(trace, start):
        if node.definition is not None or node.op == INPUT:  # What it has bound stays.
            traced.nodes.append(trace.nodes.pop(node.name))
    has_written = any(updates.get(name) is not new for name, new in trace.updates.items())
    differentiates = any(node.definition is GRAD_PLACEHOLDER for node in traced.nodes)
    if has_written or differentiates or len(trace.losses) > losses:
        trace.updates, trace.losses = updates, trace.losses[:losses]
        traced.error = GraphError(
            f"In a graph, {traced.name}.backward can only compute with tensors. It cannot write to "
            f"a buffer, or call backward or autograd.grad. Use eager code for that.{locate()}"
        )
    if traced.error is None:
        used = [name for node in traced.nodes for name in node.inputs]
        used += [value for _, value in traced.saved_outputs.values()]
        used += filter(None, traced.results)
        traced.constants = [name for name in dict.fromkeys(used) if name in trace.nodes]
