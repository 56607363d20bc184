"""Replays a graph's batches under any policy, dtype and scale, and changes nothing.

A replay runs the compiler's passes as far as the gradients and leaves out every update. The loss
scale and the key of the dropout masks become inputs, so that no state need be written to try one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from amptutor.amp.casts import insert_casts, remove_markers
from amptutor.amp.coloring import color
from amptutor.amp.policy import Policy
from amptutor.amp.scaler import StaticGradScaler
from amptutor.analysis.diagnosis.twin import TWIN_SCALE, Comparison, Pair, half_copy, pair_with_twin
from amptutor.analysis.replaying import micro_batches
from amptutor.analysis.static_warnings import VIEWS
from amptutor.backends import CPU
from amptutor.backends.base import DeviceArray, Executable, Report
from amptutor.compiler.binding import bound_arrays, model_backend, start_bindings
from amptutor.compiler.capture import capture
from amptutor.compiler.gradients import differentiate
from amptutor.compiler.pipeline import Compilation
from amptutor.core.dtypes import DType, HostArray, float32
from amptutor.core.lowering import lower_program
from amptutor.core.primitives import Schedule, raise_failed_check
from amptutor.core.program import INPUT, PARAMETER, Node, Program, drop_dead_nodes
from amptutor.frontend import Tensor, creation
from amptutor.nn.graph import Graph
from amptutor.runtime.inputs import Signature, arrays_for, check_signature, read_arguments

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Settings(NamedTuple):
    """What a fix may change. `dtype` is None with AMP off."""

    policy: Policy
    dtype: DType | None
    scale: float


class Batch(NamedTuple):
    """A batch or, with gradient accumulation, one of its micro-batches."""

    number: int  # 0 for the first one given
    signature: Signature
    data: list[Tensor | HostArray]
    step: int  # With the seed, it decides the dropout masks.


class Variant:
    """The graph for one kind of input, under one policy and dtype."""

    def __init__(self, traced: Compilation, policy: Policy, dtype: DType | None) -> None:
        pruned = traced.stages["pruned"]
        coloring = color(pruned, policy, dtype)
        colored = insert_casts(pruned, coloring)
        self.forward = remove_markers(colored)
        self.compilation = replace(
            traced,
            setup=replace(traced.setup, policy=policy, amp_dtype=dtype),
            stages=traced.stages | {"colored": colored, "cast": self.forward},
            coloring=coloring,
            warnings=coloring.warnings,
        )
        self.is_training = bool(traced.setup.optimizations)

    def blamed_op(self, node: Node, *, past_views: bool = False) -> str | None:
        """The op, among those that the user called, that a forward or backward node works for.

        With `past_views`, the op that computes is preferred to a reshape between it and a cast.
        """

        def is_candidate(node: Node) -> bool:
            return node.is_user_op and not (past_views and node.op in VIEWS and node.dtype.is_half)

        nodes, consumers = self.forward.by_name, self.forward.consumers
        if node.phase == "backward":
            node = nodes.get(node.origin or "") or nodes[self.forward.losses[0]]
        # A cast works for the op on its half side. Each walk goes one way, and so it ends.
        after, before = node, node
        while not is_candidate(after) and consumers[after.name]:
            after = nodes[consumers[after.name][0]]
        while not is_candidate(before) and before.inputs:
            before = nodes[before.inputs[0]]
        sides = (after, before) if node.dtype.is_half or not node.inputs else (before, after)
        found = next((side.name for side in sides if is_candidate(side)), None)
        return self.blamed_op(node) if past_views and found is None else found


class _Lowered:
    """A variant with its backward pass and its twin, ready to be loaded."""

    def __init__(self, variant: Variant, scaler: Any) -> None:
        setup, self.bindings = variant.compilation.setup, variant.compilation.bindings
        program = variant.forward
        if variant.is_training:
            program = differentiate(program, replace(setup, scaler=scaler), self.bindings)
        losses = variant.forward.losses
        self.program = drop_dead_nodes(replace(program, losses=losses, updates={}))
        labels = {id(setup.counters.seed): "seed", id(setup.counters.calls): "step"}
        labels |= {id(scaler._scale): "scale"} if scaler else {}
        self.fed = {
            name: labels[id(tensor)]
            for name, tensor in self.bindings.tensors.items()
            if id(tensor) in labels and name in self.program.by_name
        }
        # The half copies of the weights. They are made once, for all replays.
        self.copies = {
            node.name: node
            for node in self.program.nodes
            if node.is_inserted_cast and node.dtype.is_half and node.type.size
            if self.program.by_name[node.inputs[0]].op == PARAMETER
            if self.program.by_name[node.inputs[0]].dtype is float32
        }

    @cached_property
    def pair(self) -> Pair:
        nodes = (n._replace(op=INPUT) if n.name in self.fed else n for n in self.program.nodes)
        scale = next((name for name, label in self.fed.items() if label == "scale"), None)
        return pair_with_twin(self.program.with_nodes(nodes), scale, self.copies)

    @cached_property
    def schedule(self) -> Schedule:
        return lower_program(self.pair.program)


@dataclass(frozen=True, eq=False)
class Replay:
    """One batch under one choice of settings, with each tensor compared to its twin."""

    batch: Batch
    settings: Settings
    variant: Variant
    program: Program  # forward and backward
    tensors: Mapping[str, Comparison]

    def compared_inputs(self, name: str) -> list[str]:
        inputs = dict.fromkeys(self.program.by_name[name].inputs)
        return [source for source in inputs if source in self.tensors]

    def leaf_values(self, name: str) -> HostArray:
        """The contents of an input, a parameter, a buffer or a constant."""
        inputs = [node.name for node in self.variant.forward.nodes if node.op == INPUT]
        given = dict(zip(inputs, self.batch.data, strict=True))
        value = given[name] if name in given else self.variant.compilation.bindings.tensors[name]
        return value.numpy() if isinstance(value, Tensor) else value


class Replayer:
    """Remembers each replay's summaries, but holds the memory of only one program at a time."""

    def __init__(self, graph: Graph, calls: Sequence[Arguments]) -> None:
        self._graph = graph
        self.setup = setup = graph._setup()
        self.is_training = bool(setup.optimizations)
        scale = setup.scaler.get_scale() if setup.scaler and self.is_training else 1.0
        self.settings = Settings(setup.policy, setup.amp_dtype, scale)
        # To try scales on a graph that has no scaler. Half parameters allow none.
        self.can_scale = self.is_training and not any(
            parameter.dtype.is_half and parameter.requires_grad for parameter in setup.trained
        )
        self._scaler = setup.scaler or (StaticGradScaler(1.0) if self.can_scale else None)
        has_seed = graph._parts.has_seed
        self._seed = setup.counters.seed.item() if has_seed else creation.randomness.seed
        self._traced: dict[Signature, Compilation] = {}
        self._variants: dict[tuple[Signature, Policy, DType | None], Variant] = {}
        self._lowered: dict[Variant, _Lowered] = {}
        self._loaded: tuple[_Lowered, Executable] | None = None
        self._copies: dict[tuple[str, DType], tuple[DeviceArray, Comparison]] = {}
        self._replays: dict[tuple[int, int, Settings], Replay] = {}
        self.batches = [part for pair in enumerate(calls) for part in self._split(*pair)]

    def _split(self, number: int, call: Arguments) -> list[Batch]:
        signature, data = read_arguments(*call)
        check_signature(signature)
        if signature not in self._traced:
            devices = (v._backend for v in data if isinstance(v, Tensor) and v._backend is not CPU)
            bindings = start_bindings(self.setup, model_backend(self.setup) or next(devices, CPU))
            traced, result = capture(self._graph.build, self.setup, *signature, bindings)
            stages = {"traced": traced, "pruned": drop_dead_nodes(traced)}
            uncolored = color(stages["pruned"], self.setup.policy, None)
            self._traced[signature] = Compilation(
                self.setup, stages, uncolored, bindings, result, warnings=()
            )
        calls = int(self.setup.counters.calls.item())
        parts = self.setup.accumulation_steps if self.is_training else 1
        if parts == 1:
            return [Batch(number, signature, data, calls)]
        return [
            Batch(number, signature, [*arrays], step)
            for step, arrays in enumerate(micro_batches(data, parts), start=calls * parts)
        ]

    def variant(self, batch: Batch, settings: Settings) -> Variant:
        key = (batch.signature, settings.policy, settings.dtype)
        if key not in self._variants:
            self._variants[key] = Variant(self._traced[batch.signature], *key[1:])
        return self._variants[key]

    def replay(self, batch: Batch, settings: Settings) -> Replay:
        key = (batch.number, batch.step, settings)
        if key not in self._replays:
            variant = self.variant(batch, settings)
            if variant not in self._lowered:
                self._lowered[variant] = _Lowered(variant, self._scaler)
            lowered = self._lowered[variant]
            tensors = self._run(lowered, batch, settings.scale)
            self._replays[key] = Replay(batch, settings, variant, lowered.program, tensors)
        return self._replays[key]

    def replays(self, settings: Settings) -> list[Replay]:
        return [self.replay(batch, settings) for batch in self.batches]

    def _load(self, lowered: _Lowered) -> Executable:
        program, bindings = lowered.pair.program, lowered.bindings
        leaves = [node for node in program.nodes if node.definition is None and node.op != INPUT]
        bound = Program(tuple(node for node in leaves if node.name not in lowered.copies))
        arrays = dict(zip(bound.by_name, bound_arrays(bound, bindings), strict=True))
        wanted = {(name, node.dtype) for name, node in lowered.copies.items()}
        self._copies = {key: copy for key, copy in self._copies.items() if key in wanted}
        for name, node in lowered.copies.items():
            if (name, node.dtype) not in self._copies:
                weight = program.by_name[node.inputs[0]]
                copy = half_copy(bindings.backend, arrays[weight.name], weight.type, node.dtype)
                self._copies[name, node.dtype] = copy
            arrays[name] = self._copies[name, node.dtype][0]
        return bindings.backend.load(lowered.schedule, [arrays[node.name] for node in leaves])

    def _run(self, lowered: _Lowered, batch: Batch, scale: float) -> dict[str, Comparison]:
        program, backend = lowered.pair.program, lowered.bindings.backend
        if not program.report:
            return {}
        if self._loaded is None or self._loaded[0] is not lowered:
            self._loaded = None  # Its memory goes before the next program's comes.
            self._loaded = lowered, self._load(lowered)
        values = {"seed": self._seed, "step": batch.step, "scale": scale}
        fed = {name: values[label] for name, label in lowered.fed.items()} | {TWIN_SCALE: 1.0}
        given = iter(arrays_for(backend, batch.data))
        inputs = [
            np.asarray(fed[node.name], node.dtype.numpy) if node.name in fed else next(given)
            for node in program.nodes
            if node.op == INPUT
        ]
        reports: deque[tuple[Any, Report]] = deque()
        self._loaded[1].launch(inputs, reports, None)
        report, checks = reports[0][1].read(), lowered.schedule.checks
        raise_failed_check(checks, report)
        copies = {name: comparison for (name, _), (_, comparison) in self._copies.items()}
        return copies | lowered.pair.read(report[len(checks) :])
