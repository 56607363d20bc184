"""A `Trace` turns tensor code into a `Program`: while it is active, ops are written, not run.

The user's `build` is traced, and so is the engine's own tensor code for gradients, optimizers,
schedules and the scaler. Real tensors that such code touches are *bound*: they become named
nodes, and the program reads (and may update) their memory on every call.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from amptutor.backends.base import Backend
from amptutor.formats.dtypes import TensorType
from amptutor.frontend.grad_mode import is_grad_enabled, set_grad_enabled
from amptutor.frontend.tensor_base import is_tensor, wrap
from amptutor.ir import regions
from amptutor.ir.op import Call
from amptutor.ir.program import CONSTANT, INPUT, STATE, Node, Phase, Program
from amptutor.ir.regions import Region
from amptutor.support.errors import GraphError
from amptutor.support.source import Source, calling_line, locate

if TYPE_CHECKING:
    from amptutor.frontend.tensor import Tensor

MAX_NODES = 200_000

Result = TypeVar("Result")


class LeftoverTracer(GraphError):
    """Traced code has used a tensor that an earlier trace left behind."""

    def __init__(self, tracer: Tensor) -> None:
        self.tracer, self.where = tracer, locate(calling_line())
        super().__init__(
            f"This tensor ({tracer._name}) was made while a graph was traced, and has no values. "
            "Return it from build to get them. To carry it from call to call, make it a module's "
            f"buffer with register_buffer.{self.where}"
        )


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


class active:
    """Makes `trace` this thread's trace in a `with` block. A region around it does not reach in.

    It is no generator: one that an interrupt left suspended would clean up at some later time.
    """

    def __init__(self, trace: Trace | None) -> None:
        self._trace = trace

    def __enter__(self) -> None:
        self._outer = current.trace, regions.current.region, regions.current.recipe
        current.trace, regions.current.region, regions.current.recipe = self._trace, None, None

    def __exit__(self, *exception: object) -> None:
        current.trace, regions.current.region, regions.current.recipe = self._outer


def outside_regions() -> active:
    return active(current.trace)


def sheltered(work: Callable[[], Result]) -> Result:
    """Calls `work`, and leaves this thread's trace, region and grad mode as they were.

    Its `with` blocks do so too, unless an interrupt lands in the very lines that end one.
    """
    outer = current.trace, regions.current.region, regions.current.recipe
    grad_mode = is_grad_enabled()
    try:
        return work()
    except BaseException:
        current.trace, regions.current.region, regions.current.recipe = outer
        set_grad_enabled(grad_mode)
        raise


def bookkeeping(result: Tensor) -> AbstractContextManager[None]:
    """For ops that update a layer's statistics, next to the op that made `result`.

    They are no part of the colored forward graph, and see their inputs as that op does.
    """
    if current.trace is None or result._node is None:
        return outside_regions()
    return current.trace.on_behalf_of(result._node, "update")


def section(name: str) -> AbstractContextManager[None]:
    """Groups the engine's own ops under a module path, so that views can fold them."""
    return nullcontext() if current.trace is None else current.trace.inside(name)


def refuse_inside_build(what: str, fix: str) -> None:
    if current.trace is not None:
        raise GraphError(f"{what} inside build. {fix}{locate()}")


def refuse_carrying_over(name: str, old: object, new: object) -> None:
    """For `self.total = self.total + x` on a plain attribute: each call would read the old one."""
    trace = current.trace
    is_traced = is_tensor(new) and new._trace is not None
    if trace is not None and is_traced and id(old) in trace._names:
        raise GraphError(
            f"build reads the attribute {name} and then replaces it, but it runs only once, so no "
            "call would see the new value. To carry a value from call to call, make it a module's "
            f"buffer with register_buffer. Otherwise use a local variable.{locate()}"
        )


@dataclass(frozen=True)
class Bindings:
    """The real tensors behind a program's nodes."""

    backend: Backend
    # The name and node type of each tensor that the graph knows.
    known: Mapping[Tensor, tuple[str, str]] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # by node
    random_key: tuple[Tensor, Tensor] | None = None  # the seed and the step
    first_stream: int = 0  # Each rank has streams of its own, and so its own dropout masks.


class NodeMetadata(NamedTuple):
    """What new nodes say about themselves, when the call stack and the region do not."""

    phase: Phase
    origin: str | None = None
    source: Source | None = None
    region: Region | None = None
    name: str | None = None


class Trace:
    def __init__(self, bindings: Bindings, start: Program | None = None) -> None:
        """Binds further tensors in a copy of `bindings`. New nodes follow those of `start`."""
        self.known, self.tensors = dict(bindings.known), dict(bindings.tensors)
        self.bindings = replace(bindings, known=self.known, tensors=self.tensors)
        self.module_paths: dict[int, str] = {}  # of the graph's own modules, by id
        self.modules: dict[int, Any] = {}  # those that were called
        self.nodes: dict[str, Node] = dict(start.by_name) if start else {}
        self.module = ""
        self.metadata: NodeMetadata | None = None
        self.losses: list[Tensor] = []
        self.updates: dict[str, Tensor] = {}  # the latest values of bound tensors
        self.warnings: list[str] = []  # for the plan, and so for a diagnosis
        self.random_ops = 0
        self._counts: Counter[str] = Counter()
        self._names = {id(tensor): name for name, tensor in bindings.tensors.items()}
        self._leaves: dict[str, Tensor] = {}

    def value(self, name: str) -> Tensor:
        """A tensor that stands for an existing node, with no history."""
        node = self.nodes[name]
        tensor = wrap(node.type, self.bindings.backend, None)
        tensor._node, tensor._trace = node, self
        return tensor

    def leaf(self, node: Node) -> Tensor:
        """The one tensor that stands for an input or a bound node, and collects its gradient."""
        if node.name not in self._leaves:
            self.nodes.setdefault(node.name, node)
            self._leaves[node.name] = self.value(node.name)
            self._leaves[node.name]._requires_grad = node.requires_grad
        return self._leaves[node.name]

    def add_input(self, name: str, kind: TensorType) -> Tensor:
        return self.leaf(Node(self._unique(name), INPUT, kind))

    def bind(self, tensor: Tensor) -> Tensor:
        """The leaf for a real tensor: its value when the call begins."""
        if id(tensor) not in self._names:
            op = STATE if tensor._is_state else CONSTANT
            name, op = self.known.get(tensor) or (self._numbered(op), op)
            self._names[id(tensor)] = name = self._unique(name)
            self.tensors[name] = tensor
        name = self._names[id(tensor)]
        if name in self.nodes:
            return self.leaf(self.nodes[name])
        _, op = self.known.get(tensor, ("", STATE if tensor._is_state else CONSTANT))
        is_known = tensor in self.known and op != STATE
        return self.leaf(
            Node(
                name,
                op,
                tensor._type,
                requires_grad=tensor.requires_grad and tensor._is_state,
                module=name.rpartition(".")[0] if is_known else self.module,
                phase="update" if self.metadata and self.metadata.phase == "update" else "forward",
            )
        )

    def lift(self, tensor: Tensor) -> Tensor:
        if tensor._trace is self:
            return tensor
        if tensor._trace is not None:
            raise LeftoverTracer(tensor)
        leaf = self.bind(tensor)
        # One leaf stands for all uses, so it cannot be trainable for some and frozen for others.
        is_toggled = tensor._is_state and tensor.requires_grad != leaf.requires_grad
        if is_toggled and self.metadata is None and is_grad_enabled():
            raise GraphError(
                f"requires_grad of {leaf._name} changed between two of its uses in build. Use its "
                f".detach() where it should be frozen, or give each loss its own graph.{locate()}"
            )
        return self.updates.get(leaf._name, leaf)

    def add(
        self, call: Call, inputs: Sequence[Tensor], kind: TensorType, requires_grad: bool
    ) -> Tensor:
        if self.metadata is None and len(self.nodes) >= MAX_NODES:
            raise too_many_ops()
        metadata = self.metadata or NodeMetadata(
            "forward", None, calling_line(), regions.current.region
        )
        # The gradient of a cast is a cast too, and must not take a forward op's number.
        label = (
            "cast_grad" if (call.op.name, metadata.phase) == ("cast", "backward") else call.op.name
        )
        name = self._unique(metadata.name) if metadata.name else self._numbered(label)
        self.nodes[name] = Node(
            name=name,
            op=call.op.name,
            type=kind,
            inputs=tuple([tensor._name for tensor in inputs]),
            definition=call.op,
            roles=call.roles,
            attributes=call.attributes,
            requires_grad=requires_grad,
            module=self.module,
            source=metadata.source,
            phase=metadata.phase,
            region=metadata.region,
            origin=metadata.origin,
        )
        return self.value(name)

    def add_loss(self, loss: Tensor) -> None:
        self.losses.append(self.lift(loss))

    def write(self, state: Tensor, value: Tensor) -> None:
        self.updates[self.bind(state)._name] = self.lift(value)._snapshot()

    def _numbered(self, label: str) -> str:
        stem = f"{self.module}/{label}" if self.module else label
        while (name := f"{stem}_{self._counts[stem]}") in self.nodes or name in self.tensors:
            self._counts[stem] += 1
        return name

    def _unique(self, name: str) -> str:
        while name in self.nodes or name in self.tensors:
            name += "'"
        return name

    @contextmanager
    def inside(self, module: str, metadata: NodeMetadata | None = None) -> Iterator[None]:
        outer = self.module, self.metadata
        self.module, self.metadata = module, metadata or self.metadata
        try:
            yield
        finally:
            self.module, self.metadata = outer

    def on_behalf_of(self, node: Node, phase: Phase) -> AbstractContextManager[None]:
        return self.inside(node.module, NodeMetadata(phase, node.name, node.source, node.region))

    def program(self, **roots: Any) -> Program:
        """The nodes so far. `roots` are the other fields of `Program`, as traced tensors."""

        def names(values: Sequence[Tensor] | Mapping[str, Tensor]) -> Any:
            if isinstance(values, Mapping):
                return {key: self.lift(value)._name for key, value in values.items()}
            return tuple(self.lift(value)._name for value in values)

        fields = {key: names(values) for key, values in roots.items()}
        return Program(tuple(self.nodes.values()), **fields)


def too_many_ops() -> GraphError:
    return GraphError(
        f"This graph has more than {MAX_NODES:,} ops. A trace unrolls every Python loop and every "
        "accumulation step: keep the loop over batches outside build, and use whole-tensor ops in "
        f"place of loops over elements.{locate()}"
    )
