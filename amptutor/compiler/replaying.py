"""Runs a program's ops on tracers again, which puts them on the tape for a backward walk."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from amptutor.amp.coloring import per_op_dtypes
from amptutor.amp.policy import class_of, matches
from amptutor.compiler.setup import Setup
from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor, tape
from amptutor.frontend.creation import zeros
from amptutor.frontend.dispatch import dispatch
from amptutor.frontend.function_tracing import TracedBackward, traced_backward
from amptutor.frontend.grad_mode import is_grad_enabled, set_grad_enabled
from amptutor.frontend.tracing import NodeMetadata, Trace
from amptutor.ir.op import Call, OpClass
from amptutor.ir.program import Node, Program
from amptutor.ops import casts, views
from amptutor.support.errors import GraphError
from amptutor.support.source import locate

# Makes a node's value from the values so far.
Run = Callable[[Node, Mapping[str, Tensor]], Tensor]


def run_node(node: Node, values: Mapping[str, Tensor]) -> Tensor:
    assert node.definition is not None
    inputs = [values[name] for name in node.inputs]
    return dispatch(node.definition, node.roles, inputs, node.attributes)


def replay(
    trace: Trace,
    program: Program,
    given: Mapping[str, Tensor],
    suffix: str = "",
    run: Run = run_node,
) -> dict[str, Tensor]:
    """Each node's new value. `given` replaces inputs and bound tensors."""
    values: dict[str, Tensor] = {}
    for node in program.nodes:
        if node.definition is None:
            values[node.name] = given[node.name] if node.name in given else trace.leaf(node)
            continue
        source = values.get(node.origin or "")
        origin = node.origin if source is None else source._name
        metadata = NodeMetadata(node.phase, origin, node.source, node.region, node.name + suffix)
        with trace.inside(node.module, metadata), set_grad_enabled(node.requires_grad):
            value = values[node.name] = run(node, values)
        if node.definition is views.detach and node.requires_grad:
            trace.nodes[value._name] = trace.nodes[value._name]._replace(requires_grad=True)
            value._requires_grad = True  # `build` called requires_grad_ here.
    return values


def uncast(program: Program, name: str) -> Node:
    node = program.by_name[name]
    return program.by_name[node.inputs[0]] if node.is_inserted_cast else node


class FunctionTaping:
    """Runs nodes, and makes a walk go through the traced backward of each `autograd.Function`."""

    def __init__(self, trace: Trace, program: Program, setup: Setup) -> None:
        self._trace, self._program, self._setup = trace, program, setup
        self._entries: dict[TracedBackward, tape.FunctionEntry] = {}
        self._dtypes: dict[
            tuple[TracedBackward, int], DType
        ] = {}  # in which `forward` made each output

    def __call__(self, node: Node, values: Mapping[str, Tensor]) -> Tensor:
        result = run_node(node, values)
        if (traced := traced_backward(node)) is None:
            return result
        if traced not in self._entries:
            arguments = node.call(self._program.by_name).arguments([values[n] for n in node.inputs])
            sources = [tape.target_of(tensor) for tensor in arguments["tensors"]]
            backward = partial(self._backward, node, arguments)
            self._entries[traced] = tape.FunctionEntry(sources, result._node, backward)
        index = dict(node.attributes)["index"]
        self._dtypes[traced, index] = uncast(self._program, node.inputs[0]).dtype
        entry = tape.OutputEntry([self._entries[traced]], result._node, index)
        return tape.with_history(result, entry)

    def _backward(
        self,
        node: Node,
        arguments: Mapping[str, Any],
        entry: tape.FunctionEntry,
        arrived: Mapping[int, Tensor],
        keep: bool,
    ) -> list[Tensor | None]:
        traced: TracedBackward = arguments["backward"]
        inputs, constants = arguments["tensors"], arguments.get("constants", [])
        self._check(traced, node)
        values = dict(zip(traced.constants, constants, strict=True))
        for index, incoming in traced.incoming.items():
            if index in arrived:
                values[incoming.name] = arrived[index].to(self._dtypes[traced, index])
            else:
                values[incoming.name] = zeros(incoming.shape, dtype=incoming.dtype)
        for name, (index, value) in traced.saved_outputs.items():
            values[name] = values[value]
            self._dtypes[traced, index] = values[value].dtype
            if is_grad_enabled():  # A node of its own, so that a later replay finds its history.
                attributes = tuple((dict(node.attributes) | {"index": index}).items())
                assert node.definition is not None
                operands = [values[value], *inputs, *constants]
                again = dispatch(node.definition, node.roles, operands, attributes)
                values[name] = tape.with_history(again, tape.OutputEntry([entry], None, index))
        is_kept = any(matches(e, n) for e in self._setup.policy.keep_fp32 for n in traced.forward)
        for step in traced.nodes:
            if step.definition is not None:
                with set_grad_enabled(is_grad_enabled() and step.requires_grad):
                    values[step.name] = self._run_cast(step, values, is_kept)
        return [
            None if name is None else values[name].to(tensor.dtype)
            for name, tensor in zip(traced.results, inputs, strict=True)
        ]

    def _check(self, traced: TracedBackward, node: Node) -> None:
        if traced.error is not None:
            raise traced.error
        if is_grad_enabled() and traced.applies_a_function:
            raise GraphError(
                f"In a graph, {traced.name} has no second-order gradient, because its backward "
                f"applies an autograd.Function. Write it with ordinary ops.{locate(node.source)}"
            )
        if is_grad_enabled() and traced.doubt:
            self._trace.warnings.append(traced.doubt + locate(node.source))

    def _run_cast(self, node: Node, values: Mapping[str, Tensor], is_kept: bool) -> Tensor:
        """Nothing colors a backward pass. So it goes op by op, as under autocast in eager code."""
        op, region, half = node.definition, node.region, self._setup.amp_dtype
        assert op is not None
        inputs = [values[name] for name in node.inputs]
        if half is not None and op is not casts.cast:
            op_class: OpClass = "unlisted"
            if region is not None and (is_kept or not region.enable):
                op_class = "black"
            elif region is not None:
                op_class = region.classes.get(op.name) or class_of(self._setup.policy, op)
            call = Call(op, node.roles, tuple(tensor._type for tensor in inputs), node.attributes)
            wanted = per_op_dtypes(call, op_class, half)
            inputs = [tensor.to(dtype) for tensor, dtype in zip(inputs, wanted, strict=True)]
        return dispatch(op, node.roles, inputs, node.attributes)
