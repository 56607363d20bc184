"""A `Program` is what views show and passes rewrite: a typed, single-assignment list of ops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from amptutor.formats.dtypes import DType, Shape, TensorType
from amptutor.ir.op import Attributes, Call, Op, Trait
from amptutor.ir.regions import Region
from amptutor.support.source import Source

Phase = Literal["forward", "backward", "update"]

# Nodes that compute nothing. An input comes with each call; the others are bound to tensors.
INPUT, PARAMETER, BUFFER, STATE, CONSTANT = "input", "parameter", "buffer", "state", "constant"
# Hands a value out of the forward pass. It is unlisted, so the value keeps its dtype under AMP.
OUTPUT = "output"


class Node(NamedTuple):
    name: str
    op: str
    type: TensorType
    inputs: tuple[str, ...] = ()
    definition: Op | None = None  # None for inputs and bound tensors
    roles: tuple[str, ...] = ()
    attributes: Attributes = ()
    requires_grad: bool = False
    module: str = ""
    source: Source | None = None
    phase: Phase = "forward"
    region: Region | None = None
    # The node that this one was made for: a gradient's forward op, or what an AMP cast converts.
    origin: str | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_inserted_cast(self) -> bool:
        return self.op == "cast" and self.phase == "forward" and self.origin is not None

    @property
    def is_inserted_quantization(self) -> bool:
        """Whether a recipe put it there. Its origin is then the linear layer."""
        return self.origin is not None and self.has(Trait.QUANTIZES)

    @property
    def is_user_op(self) -> bool:
        """Whether the user's code called this op."""
        is_op = self.definition is not None and self.op != OUTPUT
        return is_op and self.phase == "forward" and self.origin is None

    @property
    def is_contraction(self) -> bool:
        """Whether it is a matmul, a convolution or attention, whatever the policy says."""
        is_white = self.definition is not None and self.definition.op_class == "white"
        return is_white and not self.has(Trait.MARKER)

    def has(self, traits: Trait) -> bool:
        """Whether its op has any of these."""
        return self.definition is not None and bool(self.definition.traits & traits)

    def call(self, nodes: Mapping[str, Node]) -> Call:
        assert self.definition is not None
        types = tuple(nodes[name].type for name in self.inputs)
        return Call(self.definition, self.roles, types, self.attributes)


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes in topological order, and the names of those that matter afterwards."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...] = ()
    # What `backward` was called on, and after differentiation their sum.
    losses: tuple[str, ...] = ()
    gradients: Mapping[str, str] = field(default_factory=dict)  # by parameter
    updates: Mapping[str, str] = field(default_factory=dict)  # next values, by bound node
    report: Mapping[str, str] = field(default_factory=dict)  # small values for the host, by label

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        consumers: dict[str, list[str]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                consumers[name].append(node.name)
        return consumers

    @property
    def roots(self) -> list[str]:
        mapped = (self.gradients, self.updates, self.report)
        return [*self.outputs, *self.losses, *(name for m in mapped for name in m.values())]

    def with_nodes(self, nodes: Iterable[Node]) -> Program:
        return replace(self, nodes=tuple(nodes))


def drop_dead_nodes(program: Program) -> Program:
    """Keeps the inputs, and what a root or an update needs."""
    live = {*program.roots, *program.updates, *program.gradients}
    for node in reversed(program.nodes):
        if node.name in live:
            live.update(node.inputs)
            if node.origin is not None and node.phase == "update":
                live.add(node.origin)
    return program.with_nodes(n for n in program.nodes if n.name in live or n.op == INPUT)
