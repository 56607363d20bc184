"""Adds the backward pass to a forward pass: a node for each gradient that an op hands on."""

import bisect
import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amptutor.ir.op import Op, Trait
from amptutor.ir.program import Node
from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.forward import ForwardTrace
from amptutor.pytorch.diagnosing.op_records import gradient_record, record, type_of
from amptutor.pytorch.diagnosing.preserving import storage_of


def _autograd_nodes(root: Any) -> list[Any]:
    found, pending = {root: None}, [root]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                pending.append(node)
    return list(found)


def backward_into(loss: Any, parameters: Sequence[Any]) -> None:
    """Other leaves, such as the weights of `loss_fn`, keep the gradients that they had."""
    own = set(map(id, parameters))
    leaves = [node.variable for node in _autograd_nodes(loss.grad_fn) if hasattr(node, "variable")]
    others = [(leaf, leaf.grad) for leaf in leaves if id(leaf) not in own]
    try:
        for leaf, _ in others:
            leaf.grad = None
        loss.backward()
    finally:
        for leaf, gradient in others:
            leaf.grad = gradient


class BackwardTrace:
    """Each of autograd's nodes belongs to the op during which it was made, or to a leaf."""

    def __init__(self, forward: ForwardTrace, scale: float, flush: float) -> None:
        self._forward, self._scale, self._flush = forward, scale, flush
        self.gradients: dict[str, str] = {}
        self.running: str | None = None  # the op whose gradient is being computed
        # By op: the share of a mask, such as a clamp's, that differs from the reference's.
        self.changed_masks: dict[str, float] = {}
        self._owners: dict[Any, str] = {}
        self._arrived: defaultdict[str, list[str]] = defaultdict(list)
        self._parts: defaultdict[tuple[Any, int], list[str]] = defaultdict(list)

    def _owner(self, node: Any) -> str:
        forward = self._forward
        if hasattr(node, "variable"):
            return forward.name_of(node.variable)
        number = internals.sequence_number(node)
        if number in forward.cast_numbers:
            return forward.cast_numbers[number]
        place = bisect.bisect_right(forward.numbers, number, key=lambda entry: entry[0])
        if not hasattr(node, "saved_tensors"):
            return forward.numbers[max(place - 1, 0)][1]
        # A custom function's node is made before its ops. The first that is half stands for it.
        names = [name for _, name in forward.numbers[min(place, len(forward.numbers) - 1) :]]
        inside = itertools.takewhile(
            lambda name: name in forward.called and forward.called[name].site.in_custom_function,
            names,
        )
        is_half = (n for n in inside if forward.decisions[n].is_half)
        return next((n for n in is_half if not forward.nodes[n].has(Trait.VIEW)), names[0])

    def run(self, loss: Any, loss_name: str, parameters: Sequence[Any]) -> None:
        self._forward.numbers.append((internals.next_sequence_number(), loss_name))
        scaled = loss.float().sum() * self._scale
        with contextlib.ExitStack() as stack:
            with internals.unobserved():
                self._owners = {n: self._owner(n) for n in _autograd_nodes(scaled.grad_fn)}
            for node in self._owners:
                if not hasattr(node, "variable"):
                    stack.enter_context(node.register_prehook(functools.partial(self._enter, node)))
                    stack.enter_context(node.register_hook(functools.partial(self._leave, node)))
            self._forward.shadows.listener = self._on_kernel
            stack.callback(setattr, self._forward.shadows, "listener", None)
            backward_into(scaled, parameters)
        with internals.unobserved():
            for parameter in parameters:
                if parameter.grad is not None:
                    self._add_parameter(parameter)

    def _on_kernel(self, kernel: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        is_mask = getattr(result, "dtype", None) == torch.bool and storage_of(result) is not None
        choices = self._forward.shadows.choices.get(storage_of(result)) if is_mask else None
        if choices and self.running and not kernel.is_view:
            share = choices.changed / choices.total
            self.changed_masks[self.running] = max(share, self.changed_masks.get(self.running, 0))
        return result

    def _add(
        self, owner: str, definition: Op, gradient: Any, inputs: list[str], **more: Any
    ) -> str:
        forward, origin = self._forward, self._forward.nodes[owner]
        suffix = "".join(f"_{value}" for _, value in more.get("attributes", ()))
        roles = tuple("grad" if forward.nodes[n].phase == "backward" else "saved" for n in inputs)
        name = f"{owner}:{'grad_sum' if definition.name == 'add' else 'grad'}{suffix}"
        node = Node(name, definition.name, type_of(gradient), tuple(inputs), definition, roles)
        name = forward.add(
            node._replace(
                module=origin.module, source=origin.source, phase="backward", origin=owner, **more
            )
        )
        is_copy = len(inputs) == 1 and inputs[0] in forward.tensors
        is_copy = is_copy and forward.nodes[inputs[0]].type.size == node.type.size
        if is_copy and (origin.has(Trait.VIEW) or (node.op == "cast" and not node.dtype.is_half)):
            forward.repeat_measurement(name, inputs[0])
        else:
            forward.measure(name, gradient, self._scale, self._flush)
        return name

    def _enter(self, node: Any, gradients: Any) -> None:
        owner = self.running = self._owners[node]
        for place, gradient in enumerate(gradients):
            parts = self._parts.pop((node, place), [])
            if len(parts) > 1 and gradient is not None:
                with internals.unobserved():
                    parts = [self._add(owner, record("add", Trait.SUMS), gradient, parts)]
            self._arrived[owner] += parts

    def _leave(self, node: Any, gradients: Any, _: Any) -> None:
        origin = self._forward.nodes[self._owners[node]]
        definition = gradient_record(origin, is_custom=hasattr(node, "saved_tensors"))
        for gradient, (following, place) in zip(gradients, node.next_functions, strict=False):
            target = self._owners.get(following, origin.name)
            if gradient is None or target == origin.name:
                continue
            # A bias's gradient is a plain sum, and a cast's or a view's a copy.
            is_plain = gradient.ndim == 1 and origin.is_contraction
            is_plain |= origin.op == "cast" or origin.has(Trait.VIEW | Trait.ALIAS | Trait.SUMS)
            inputs = [*self._arrived[origin.name], *(() if is_plain else origin.inputs)]
            places = (
                n
                for n, name in enumerate(origin.inputs)
                if name.partition("[")[0] == target or name == target
            )
            position = next(places, None)
            attributes = () if position is None else (("position", position),)
            with internals.unobserved():
                name = self._add(origin.name, definition, gradient, inputs, attributes=attributes)
            key = (id(following.variable), 0) if hasattr(following, "variable") else None
            self._parts[key or (following, place)].append(name)

    def _add_parameter(self, parameter: Any) -> None:
        """Reentrant checkpointing gives gradients of which no part was seen."""
        name, parts = self._forward.name_of(parameter), self._parts[id(parameter), 0]
        if len(parts) != 1:
            parts = [self._add(name, record("add", Trait.SUMS), parameter.grad, parts)]
        self.gradients[name] = parts[0]
