"""A graph's live modules, optimizers and scaler, and how compiled programs are tied to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from amptutor.amp.scaler import Scaler
from amptutor.backends import CPU
from amptutor.backends.base import Backend, DeviceArray
from amptutor.compiler.capture import capture
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.recipe import HistorySlot
from amptutor.compiler.setup import FrozenOptimizer, Setup
from amptutor.compiler.update import StateSlot
from amptutor.formats.dtypes import HostArray
from amptutor.frontend import Tensor, state
from amptutor.frontend.dependencies import Dependencies
from amptutor.frontend.dependencies.randomness import Draws
from amptutor.frontend.dependencies.walk import Rebuilt
from amptutor.frontend.tracing import Bindings, Trace
from amptutor.ir.program import BUFFER, INPUT, PARAMETER, STATE, Node
from amptutor.layers.module import Module
from amptutor.optim.optimizer import Optimizer
from amptutor.runtime.frozen_state import frozen_values, untrained_parameters
from amptutor.runtime.histories import Histories
from amptutor.runtime.inputs import Signature, check_signature
from amptutor.runtime.leftovers import give_values, tracers_in_cache
from amptutor.support.errors import DeviceError
from amptutor.support.pytree import branches, static_values


class Optimization(NamedTuple):
    optimizer: Optimizer
    advances_schedule: bool

    def frozen(self) -> FrozenOptimizer:
        optimizer, schedule = self.optimizer, self.optimizer._schedule
        optimizer._adopt_parameters()
        groups = tuple(map(optimizer._update_rule, optimizer.param_groups))
        return FrozenOptimizer(groups, schedule and schedule._frozen(), self.advances_schedule)


@dataclass(frozen=True)
class Members:
    graph: Any
    attributes: dict[str, Module | Tensor]  # the graph's modules and tensors, by name
    optimizations: tuple[Optimization, ...]
    scaler: Scaler | None  # None also for one that is not enabled
    histories: Histories
    setup: Setup  # all these as they are now, for the compiler

    def roots(self, signature: Signature) -> dict[str, object]:
        """Where the Python state that a trace can read begins."""
        values, kinds = list(static_values(signature.spec)), dict[type, None]()
        for kind, keys in branches(signature.spec):
            kinds[kind] = None
            values += keys
        objects = (v for v in values if type(v) not in (int, float, bool, str, type(None)))
        return (
            {"graph": self.graph}
            | {f"the {type(v).__name__} argument {n}": v for n, v in enumerate(objects)}
            | {f"the class {n} of the arguments": Rebuilt(kind) for n, kind in enumerate(kinds)}
        )

    def modules(self) -> Iterator[tuple[str, Module]]:
        for name, value in self.attributes.items():
            if isinstance(value, Module):
                yield from value.named_modules(name)

    def tensors(self) -> Iterator[tuple[str, Tensor, str]]:
        """The parameters and buffers, each with its name and its type of node."""
        for name, value in self.attributes.items():
            if isinstance(value, Module):
                yield from ((path, t, PARAMETER) for path, t in value.named_parameters(name))
                yield from ((path, t, BUFFER) for path, t in value.named_buffers(name))
            elif value._is_state:
                yield name, value, PARAMETER
        yield from ((f"parameter_{i}", t, PARAMETER) for i, t in enumerate(self.setup.trained))

    def backend(self) -> Backend | None:
        """Where the parameters and buffers are, or None if there are none."""
        first_on: dict[Backend, str] = {}
        for name, tensor, _ in self.tensors():
            first_on.setdefault(tensor._backend, name)
        if len(first_on) > 1:
            places = " and ".join(
                f"{name} is on {backend.device}" for backend, name in first_on.items()
            )
            raise DeviceError(
                f"A graph runs on one device, but {places}. Call .to(device) on both."
            )
        return next(iter(first_on), None)

    def trace(
        self, signature: Signature, backend: Backend, before: Dependencies | None = None
    ) -> tuple[Compilation, list[Module | Tensor]]:
        """The first stage, and the modules and state that `build` captured from elsewhere.

        `build` is Python, and may write to the model. That is undone, unless the caller has taken
        note of the state `before`.
        """
        state = before or Dependencies(self.roots(signature))
        draws = Draws(place.value for place in state.generators)
        try:
            traced, captured = self._capture(signature, backend)
            warnings = (
                *traced.warnings,
                *frozen_values(state, draws),
                *untrained_parameters(traced),
            )
            return replace(traced, warnings=warnings), captured
        finally:
            for cache in state.caches:
                for tracer in tracers_in_cache(cache):
                    give_values(tracer, tuple(self.setup.counters))
                if tracers_in_cache(cache):  # They depend on the inputs, and can never be used.
                    cache.cache_clear()
            if before is None:
                state.journal.undo()
                draws.undo()

    def _capture(
        self, signature: Signature, backend: Backend
    ) -> tuple[Compilation, list[Module | Tensor]]:
        check_signature(signature)
        setup, known = self.setup, dict[Tensor, tuple[str, str]]()
        for name, tensor, op in self.tensors():
            known.setdefault(tensor, (name, op))
        known |= {t: (f"graph/{name}", STATE) for name, t in setup.counters._asdict().items()}
        key, stream = (
            (setup.counters.seed, setup.counters.calls),
            setup.place.rank << 32 if setup.place else 0,
        )
        trace = Trace(Bindings(backend, known, random_key=key, first_stream=stream))
        for path, module in self.modules():
            trace.module_paths.setdefault(id(module), path)
        compilation = capture(self.graph.build, setup, *signature, trace)
        modules = [module for key, module in trace.modules.items() if key not in trace.module_paths]
        trace.modules.clear()  # Tracers may keep the trace alive.
        tensors = [t for t in trace.tensors.values() if t._is_state and t not in known]
        return compilation, [*modules, *tensors]

    def bound_tensors(self, bindings: Bindings) -> dict[str, Tensor]:
        """By node. This makes any optimizer state and amax history that is not there yet."""
        owners = {
            parameter: (optimizer, group.settings)
            for optimizer, _ in self.optimizations
            for group in optimizer.param_groups
            for parameter in group.params
        }

        def real(tensor: Tensor) -> Tensor:
            if isinstance(tensor, HistorySlot):
                return self.histories.for_slot(tensor)
            if not isinstance(tensor, StateSlot):
                return tensor
            optimizer, settings = owners[tensor.parameter]
            return optimizer._state_of(tensor.parameter, settings)[tensor.slot]

        return {name: real(tensor) for name, tensor in bindings.tensors.items()}


def backend_of(data: Sequence[Tensor | HostArray]) -> Backend:
    """Where a graph with no parameters runs."""
    for value in data:
        if isinstance(value, Tensor) and value._backend is not CPU:
            return value._backend
    return CPU


def bound_arrays(
    nodes: Sequence[Node], tensors: Mapping[str, Tensor], bindings: Bindings
) -> list[DeviceArray]:
    """The memory behind the bound nodes, in order. Constants and counters follow the model."""
    backend, arrays = bindings.backend, []
    for node in nodes:
        if node.definition is not None or node.op == INPUT:
            continue
        tensor = tensors[node.name]
        if tensor._is_state and tensor._backend is not backend:
            if tensor not in bindings.known:
                raise DeviceError(
                    f"This graph runs on {backend.device}, but build uses a parameter or buffer "
                    f"({node.type}) on {tensor.device}. Make its module an attribute of the graph, "
                    "and move all modules to one device."
                )
            state.relocate(tensor, backend.device)
        arrays.append(tensor._array_on(backend))
    return arrays
