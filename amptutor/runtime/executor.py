"""Runs a graph: finds or compiles the step that fits a call, launches it, and delivers events."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Protocol

from amptutor.backends import CPU
from amptutor.backends.base import Backend
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.setup import Setup
from amptutor.formats.dtypes import HostArray
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.tensor_base import wrap
from amptutor.layers.module import Module
from amptutor.observe.stage import Stage
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.events import EventQueue, Hook
from amptutor.runtime.guards import Guards, Watch, first_difference, take_guards
from amptutor.runtime.inputs import Signature, arrays_for, read_arguments
from amptutor.runtime.members import Members, backend_of
from amptutor.runtime.replica import SharedAt
from amptutor.support.errors import GraphError
from amptutor.support.pytree import unflatten
from amptutor.support.source import locate, warn

CACHE_SIZE = 8
WARN_AFTER = 5  # compilations in a row


class Traceable(Protocol):
    """What the executor needs of `nn.Graph`."""

    def _members(self) -> Members: ...

    def _own_values(self) -> list[object]: ...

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
        # The steps that are valid while `_watch` sees no change: the path of an ordinary call.
        self._valid: dict[tuple[Signature, bool, Backend | None], CompiledStep] = {}
        self._watch: Watch | None = None
        self._has_model = True
        self._captured: weakref.WeakValueDictionary[int, Module | Tensor]
        self._captured = weakref.WeakValueDictionary()
        self._compilations_in_a_row = 0
        self._has_warned = False

    def call(self, graph: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, data = read_arguments(args, kwargs)
        with self.lock:
            if trainable := [v for v in data if isinstance(v, Tensor) and v.requires_grad]:
                _refuse_trained_inputs(trainable, graph._members().setup)
            step = self._step_for(graph, signature, data)
            events, backend = self.events, step.backend
            arrays = step.launch(arrays_for(backend, data), events)
            self.latest = step
            # Training may learn of a bad label late, as its update is skipped. Inference may not.
            events.deliver(wait=bool(step.layout.checks) and not step.layout.is_training)
        pairs = zip(step.output_types, arrays, strict=True)
        outputs = (wrap(kind, backend, array) for kind, array in pairs)
        return unflatten(step.compilation.result, outputs)

    def explain(
        self, graph: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Compilation:
        signature, data = read_arguments(args, kwargs)
        with self.lock:
            members = graph._members()
            backend = members.backend() or backend_of(data)
            return tracing.sheltered(lambda: self._compile(members, signature, backend))

    def forget(self) -> None:
        with self.lock:
            self._valid.clear()
            self._cache.clear()

    def _step_for(
        self, graph: Traceable, signature: Signature, data: list[Tensor | HostArray]
    ) -> CompiledStep:
        own = graph._own_values()
        if self._watch is None or not self._watch.is_unchanged(own):
            self._valid.clear()
            members = graph._members()
            self._has_model = members.backend() is not None
            self._watch = Watch(own, members, self._captured.values())
        observed = bool(self.events.tensor_hooks) and self.events.wants_statistics()
        key = (signature, observed, None if self._has_model else backend_of(data))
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

    def _guards(self, graph: Traceable) -> Guards:
        return take_guards(graph._user_attributes(), graph._members(), self._captured.values())

    def _find_or_compile(
        self, graph: Traceable, signature: Signature, observed: bool, backend: Backend | None
    ) -> CompiledStep:
        members = graph._members()
        backend = backend or members.backend() or CPU
        guards = self._guards(graph)
        self._cache = [step for step in self._cache if step.is_still_bound()]
        for step in self._cache:
            fits = (step.signature, step.compilation.setup.with_statistics, step.backend)
            if fits == (signature, observed, backend) and step.guards == guards:
                self._compilations_in_a_row = 0
                break
        else:
            self._count_compilation(signature, guards)
            compilation = self._compile(members, signature, backend, observed)
            step = CompiledStep(
                compilation, members, signature, self.events.next_call, self._shared_at
            )
            # Tracing may have met new modules, and may itself have set attributes.
            step.guards, self._watch = self._guards(graph), None
            graph._before_running(step)
        self._make_most_recent(step)
        self._valid = {key: kept for key, kept in self._valid.items() if kept in self._cache}
        return step

    def _compile(
        self, members: Members, signature: Signature, backend: Backend, observed: bool = False
    ) -> Compilation:
        """As far as the whole step. `CompiledStep` goes on from there, for its device."""

        def tell_hooks(compilation: Compilation) -> None:
            for hook in list(self.pass_hooks.values()):
                if compilation.shown_as:
                    hook.function(compilation.shown_as, Stage(compilation.program))

        traced, captured = members.trace(signature, backend)
        self._captured.update({id(each): each for each in captured})
        tell_hooks(traced)
        compilation = resume(traced.at("trace", with_statistics=observed), "probe", tell_hooks)
        for message in compilation.warnings:
            warn(message)
        return compilation

    def _count_compilation(self, signature: Signature, guards: Guards) -> None:
        self._compilations_in_a_row += 1
        if self._compilations_in_a_row < WARN_AFTER or self._has_warned or self.latest is None:
            return
        self._has_warned = True
        if signature.types != self.latest.signature.types:
            cause = "the inputs' shapes or dtypes keep changing. Pad batches to a few fixed shapes"
        elif signature != self.latest.signature:
            cause = "a Python argument keeps changing. Pass it as a tensor or a NumPy scalar"
        else:
            changed = first_difference(self.latest.guards, guards) or "the device"
            cause = f"{changed} keeps changing. Keep a changing value in a buffer or an input"
        warn(f"This graph compiles again on call after call, which is slow: {cause}.")


def _refuse_trained_inputs(inputs: list[Tensor], setup: Setup) -> None:
    if not set(setup.trained).isdisjoint(inputs):
        raise GraphError(
            "An input of this call is one of the optimizer's parameters. Inputs are data and get "
            "no gradient, so it would not be trained. Assign it to the graph in __init__ and use "
            f"that in build, or pass its .detach().{locate()}"
        )
