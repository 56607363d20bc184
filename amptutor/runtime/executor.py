"""Runs a graph: finds or compiles the step that fits a call, launches it, and delivers events."""

from __future__ import annotations

import threading
import weakref
from dataclasses import replace
from typing import Any, Protocol

from amptutor.backends import CPU
from amptutor.backends.base import Backend
from amptutor.compiler.binding import model_backend
from amptutor.compiler.pipeline import Compilation, compile_graph
from amptutor.compiler.setup import Setup
from amptutor.compiler.stage import Stage
from amptutor.compiler.structure import unflatten
from amptutor.core import revision
from amptutor.core.dtypes import HostArray
from amptutor.core.errors import GraphError
from amptutor.core.program import Program
from amptutor.core.source import locate, warn
from amptutor.frontend import Tensor, tracing
from amptutor.layers.module import Module
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.events import EventQueue, Hook
from amptutor.runtime.fingerprint import Fingerprint, first_difference, take_fingerprint
from amptutor.runtime.inputs import Signature, arrays_for, check_signature, read_arguments
from amptutor.runtime.replica import SharedAt

CACHE_SIZE = 8
WARN_AFTER = 5  # compilations in a row


class Traceable(Protocol):
    """What the executor needs of `nn.Graph`."""

    def build(self, *args: Any, **kwargs: Any) -> Any: ...

    def _setup(self) -> Setup: ...

    def _user_attributes(self) -> dict[str, Any]: ...

    def _before_running(self, step: CompiledStep) -> None: ...


class Executor:
    def __init__(self) -> None:
        self._shared_at: SharedAt = {}
        self.events = EventQueue()
        self.pass_hooks: dict[object, Hook] = {}
        self.lock = threading.RLock()
        self.latest: CompiledStep | None = None
        self._cache: list[CompiledStep] = []  # the most recently chosen last
        # The steps that are known to be valid at `_revision`: the path of an ordinary call.
        self._valid: dict[tuple[Signature, bool, Backend | None], CompiledStep] = {}
        self._revision = -1
        self._has_model = True
        self._strangers: weakref.WeakValueDictionary[int, Module | Tensor]
        self._strangers = weakref.WeakValueDictionary()
        self._compilations_in_a_row = 0
        self._has_warned = False

    def call(self, graph: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, data = read_arguments(args, kwargs)
        with self.lock:
            if trainable := [v for v in data if isinstance(v, Tensor) and v.requires_grad]:
                _refuse_trained_inputs(trainable, graph._setup())
            step = self._step_for(graph, signature, data)
            events, backend = self.events, step.backend
            arrays = step.launch(arrays_for(backend, data), events)
            self.latest = step
            # Training may learn of a bad label late, as its update is skipped. Inference may not.
            events.deliver(wait=bool(step.layout.checks) and not step.layout.is_training)
        pairs = zip(step.output_types, arrays, strict=True)
        outputs = (Tensor._wrap(kind, backend, array) for kind, array in pairs)
        return unflatten(step.compilation.result, outputs)

    def explain(
        self, graph: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Compilation:
        signature, data = read_arguments(args, kwargs)
        with self.lock:
            setup = graph._setup()
            backend = model_backend(setup) or _backend_of(data)
            return tracing.sheltered(lambda: self._compile(graph, setup, signature, backend))

    def forget(self) -> None:
        with self.lock:
            self._valid.clear()
            self._cache.clear()

    def _step_for(
        self, graph: Traceable, signature: Signature, data: list[Tensor | HostArray]
    ) -> CompiledStep:
        if self._revision != (current := revision.current):
            self._valid.clear()
            self._has_model = model_backend(graph._setup()) is not None
            self._revision = current
        observed = bool(self.events.tensor_hooks) and self.events.wants_statistics()
        key = (signature, observed, None if self._has_model else _backend_of(data))
        try:
            step = self._valid.get(key)
        except TypeError as error:
            raise TypeError(
                "A graph takes tensors, arrays, lists, numbers and text, also inside tuples and "
                f"dicts, but got an {error}."
            ) from None
        if step is None:
            step = self._valid[key] = tracing.sheltered(lambda: self._find_or_compile(graph, *key))
        else:
            self._compilations_in_a_row = 0
            if step is not self.latest:
                self._make_most_recent(step)
        return step

    def _make_most_recent(self, step: CompiledStep) -> None:
        self._cache = [*(other for other in self._cache if other is not step), step][-CACHE_SIZE:]

    def _fingerprint(self, graph: Traceable) -> Fingerprint:
        return take_fingerprint(graph._user_attributes(), graph._setup(), self._strangers.values())

    def _find_or_compile(
        self, graph: Traceable, signature: Signature, observed: bool, backend: Backend | None
    ) -> CompiledStep:
        setup = replace(graph._setup(), with_statistics=observed)
        backend = backend or model_backend(setup) or CPU
        fingerprint = self._fingerprint(graph)
        self._cache = [step for step in self._cache if step.is_still_bound()]
        for step in self._cache:
            fits = (step.signature, step.compilation.setup.with_statistics, step.backend)
            if fits == (signature, observed, backend) and step.fingerprint == fingerprint:
                self._compilations_in_a_row = 0
                break
        else:
            self._count_compilation(signature, fingerprint)
            compilation = self._compile(graph, setup, signature, backend)
            step = CompiledStep(compilation, signature, self.events.next_call, self._shared_at)
            # Tracing may have met new modules, and may itself have set attributes.
            step.fingerprint = self._fingerprint(graph)
            graph._before_running(step)
        self._make_most_recent(step)
        self._valid = {key: kept for key, kept in self._valid.items() if kept in self._cache}
        return step

    def _compile(
        self, graph: Traceable, setup: Setup, signature: Signature, backend: Backend
    ) -> Compilation:
        def after_pass(name: str, program: Program) -> None:
            for hook in list(self.pass_hooks.values()):
                hook.function(name, Stage(program))

        check_signature(signature)
        compilation = compile_graph(graph.build, setup, *signature, backend, after_pass)
        bindings = compilation.bindings
        self._strangers.update(
            {key: m for key, m in bindings.modules.items() if key not in bindings.module_paths}
        )
        for tensor in bindings.tensors.values():
            if tensor._is_state and id(tensor) not in bindings.known:
                self._strangers[id(tensor)] = tensor
        bindings.modules.clear()  # Those that `build` made on the fly are forgotten with this.
        for message in compilation.warnings:
            warn(message)
        return compilation

    def _count_compilation(self, signature: Signature, fingerprint: Fingerprint) -> None:
        self._compilations_in_a_row += 1
        if self._compilations_in_a_row < WARN_AFTER or self._has_warned or self.latest is None:
            return
        self._has_warned = True
        if signature.types != self.latest.signature.types:
            cause = "the inputs' shapes or dtypes keep changing. Pad batches to a few fixed shapes"
        elif signature != self.latest.signature:
            cause = "a Python argument keeps changing. Pass it as a tensor or a NumPy scalar"
        else:
            changed = first_difference(self.latest.fingerprint, fingerprint) or "the device"
            cause = f"{changed} keeps changing. Keep a changing value in a buffer or an input"
        warn(f"This graph compiles again on call after call, which is slow: {cause}.")


def _refuse_trained_inputs(inputs: list[Tensor], setup: Setup) -> None:
    if not set(setup.trained).isdisjoint(inputs):
        raise GraphError(
            "An input of this call is one of the optimizer's parameters. Inputs are data and get "
            "no gradient, so it would not be trained. Assign it to the graph in __init__ and use "
            f"that in build, or pass its .detach().{locate()}"
        )


def _backend_of(data: list[Tensor | HostArray]) -> Backend:
    """Where a graph with no parameters runs."""
    return next((v._backend for v in data if isinstance(v, Tensor) and v._backend is not CPU), CPU)
