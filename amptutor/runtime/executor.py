"""Runs a graph: finds or compiles the step that fits a call, launches it, and delivers events.

A call takes the first of three ways that is open:

1. `_valid`: nothing has been assigned since the last call of this kind. This takes microseconds.
2. `_cache`: the Python state equals one that was traced before, as after `eval()` and `train()`.
3. `_trace`: `build` runs again. It is compiled unless its ops turn out the same as before.
"""

import threading
import weakref
from typing import Any, NamedTuple, Protocol

from amptutor.backends.base import Backend
from amptutor.compiler.compilation import Compilation
from amptutor.compiler.pipeline import resume
from amptutor.compiler.setup import Setup
from amptutor.frontend import Tensor, tracing
from amptutor.frontend.dependencies import Dependencies
from amptutor.frontend.dependencies.journal import Write
from amptutor.frontend.dependencies.watchlist import Watchlist
from amptutor.frontend.tensor_base import wrap
from amptutor.layers.module import Module
from amptutor.observe.stage import Stage
from amptutor.runtime import guards
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.events import EventQueue, Hook
from amptutor.runtime.frozen_state import without_warnings_of_draws
from amptutor.runtime.headroom import with_peaks
from amptutor.runtime.inputs import Signature, arrays_for, read_arguments
from amptutor.runtime.labels import Labels
from amptutor.runtime.leftovers import give_values
from amptutor.runtime.members import Members, backend_of
from amptutor.runtime.replica import SharedAt
from amptutor.support.errors import GraphError
from amptutor.support.pytree import unflatten
from amptutor.support.source import locate, warn

CACHE_SIZE = 8
WARN_AFTER = 5  # traces in a row


class Traceable(Protocol):
    """What the executor needs of `nn.Graph`."""

    def _members(self) -> Members: ...

    def _before_launch(self) -> None: ...

    def _before_running(self, step: CompiledStep) -> None: ...


class _Kind(NamedTuple):
    """A kind of call."""

    signature: Signature
    observed: bool  # by a tensor hook
    backend: Backend


class _Cached(NamedTuple):
    kind: _Kind
    facts: guards.Facts  # the Python state that the trace began in
    writes: list[Write]  # what it then did to that state
    step: CompiledStep


class _Valid(NamedTuple):
    watchlist: Watchlist
    cached: _Cached  # It holds as long as the watchlist is unchanged.


class Executor:
    def __init__(self) -> None:
        self._shared_at: SharedAt = {}
        self.events = EventQueue()
        self.pass_hooks: dict[object, Hook] = {}
        self.lock = threading.RLock()
        self.latest: CompiledStep | None = None
        self._cache: list[_Cached] = []  # the most recently chosen last
        self._valid: dict[_Kind, _Valid] = {}
        self._labels = Labels()
        # Modules and state that `build` has used, and that the walk from the graph did not find.
        self._captured = weakref.WeakValueDictionary[int, Module | Tensor]()
        self._traces_in_a_row = 0
        self._warned_of: set[str] = set()

    def call(self, graph: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.lock:
            step = None
            while step is None:
                signature, data = read_arguments(args, kwargs, self._labels.leave_out_unread)
                if trainable := [v for v in data if isinstance(v, Tensor) and v.requires_grad]:
                    _refuse_trained_inputs(trainable, graph._members().setup)
                observed = bool(self.events.tensor_hooks) and self.events.wants_statistics()
                step = self._step_for(graph, _Kind(signature, observed, backend_of(data)))
            events, backend = self.events, step.backend
            launched = step
            if events.headroom_hooks and events.wants_peaks():
                launched = with_peaks(step, graph._members, events.next_call, self._shared_at)
            graph._before_launch()
            arrays = launched.launch(arrays_for(backend, data), events)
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
            compilation = tracing.sheltered(
                lambda: self._compile(members.trace(signature, backend)[0])
            )
        for message in compilation.warnings:
            warn(message)
        return compilation

    def forget(self) -> None:
        self._valid, self._cache = {}, []

    def _step_for(self, graph: Traceable, kind: _Kind) -> CompiledStep | None:
        """None if `build` turns out to need a label of the batch that `kind` leaves out."""
        try:
            valid = self._valid.get(kind)
        except TypeError as error:
            raise TypeError(
                "A graph takes tensors, arrays, lists, numbers and text, also inside tuples, "
                f"dicts and dataclasses, but got an {error}."
            ) from None
        if valid is None or not valid.watchlist.is_unchanged():
            try:
                return tracing.sheltered(lambda: self._find_or_trace(graph, kind))
            except Exception:
                if self._labels.learn_from_failure(kind.signature):
                    return None
                raise
        self._traces_in_a_row = 0
        if valid.cached is not self._cache[-1]:
            self._make_most_recent(valid.cached)
        return valid.cached.step

    def _make_most_recent(self, cached: _Cached) -> None:
        self._cache = [*(c for c in self._cache if c is not cached), cached][-CACHE_SIZE:]

    def _dependencies(self, members: Members, signature: Signature) -> Dependencies:
        captured = {f"<{type(each).__name__} {key}>": each for key, each in self._captured.items()}
        return Dependencies(members.roots(signature) | captured)

    def _find_or_trace(self, graph: Traceable, given: _Kind) -> CompiledStep:
        members = graph._members()
        kind = given._replace(backend=members.backend() or given.backend)
        settings, state = guards.settings_of(members), self._dependencies(members, kind.signature)
        self._cache = [
            c for c in self._cache if c.step.settings != settings or c.step.is_still_bound(members)
        ]
        alike = [c for c in self._cache[::-1] if c.kind == kind and c.step.settings == settings]
        cached = next((c for c in alike if c.facts == state.facts), None)
        if cached is not None:
            self._traces_in_a_row = 0
            for write in cached.writes:  # as if `build` had run
                write.put(write.new)
        else:
            self._count_trace(kind, settings, state)
            try:
                cached, state = self._trace(graph, members, kind, state, alike)
            except BaseException:
                state.journal.undo()
                raise
        self._make_most_recent(cached)
        kept = {id(each) for each in self._cache}
        self._valid = {k: v for k, v in self._valid.items() if id(v.cached) in kept and k != given}
        if not cached.writes:  # Otherwise the next call begins in another state.
            bound = [tensor for tensor in cached.step.tensors.values() if tensor._is_state]
            guards.watch_settings(state, members, bound)
            self._valid[given] = _Valid(state.watchlist, cached)
        return cached.step

    def _trace(
        self,
        graph: Traceable,
        members: Members,
        kind: _Kind,
        before: Dependencies,
        alike: list[_Cached],
    ) -> tuple[_Cached, Dependencies]:
        """The new entry, and the state after it. A step that is compiled already is used again."""
        try:
            with self._labels.placeholders(kind.signature) as signature:
                traced, captured = members.trace(signature, kind.backend, before)
        except tracing.LeftoverTracer as error:
            before.journal.undo()
            return self._without_carried_state(error, before, alike), before
        self._captured.update({id(each): each for each in captured if not before.has_seen(each)})
        del captured  # Modules that `build` made on the fly end here.
        after, writes = before, before.journal.writes()
        if writes or self._captured:
            after = self._dependencies(members, kind.signature)
        if after.facts == before.facts:  # It wrote only what it never reads.
            writes = []
        facts = before.facts if writes else after.facts
        if writes:
            for route in after.tracers:
                give_values(route.value, tuple(members.setup.counters))
            quiet = without_warnings_of_draws(traced)
            drew_last_time = alike and not alike[0].facts
            if not drew_last_time and quiet.warnings != traced.warnings:
                # It may have drawn a table on first use. With no facts, this trace serves no other
                # call, and the next one will warn if it draws again.
                traced, facts = quiet, []
        same = (
            c.step for c in alike if guards.is_same_trace(c.step.compilation.at("trace"), traced)
        )
        step = next(same, None) or self._new_step(graph, members, kind, traced)
        return _Cached(kind, facts, writes, step), after

    def _new_step(
        self, graph: Traceable, members: Members, kind: _Kind, traced: Compilation
    ) -> CompiledStep:
        compilation = self._compile(traced.at("trace", with_statistics=kind.observed))
        for message in compilation.warnings:
            self._warn_once(message)
        step = CompiledStep(
            compilation, members, kind.signature, self.events.next_call, self._shared_at
        )
        graph._before_running(step)
        return step

    def _without_carried_state(
        self, error: tracing.LeftoverTracer, state: Dependencies, alike: list[_Cached]
    ) -> _Cached:
        """The latest call's values are gone, so this runs the step that left the tracer again."""
        route = next((route for route in state.tracers if route.value is error.tracer), None)
        if route is None or not alike:
            raise error
        self._warn_once(
            f"build carries {route.path} from call to call, and a graph cannot: every call starts "
            "from the value that it had before the first. Make it a module's buffer with "
            f"register_buffer, or pass it in and return it.{error.where}"
        )
        return alike[0]._replace(facts=state.facts, writes=[])

    def _compile(self, traced: Compilation) -> Compilation:
        """As far as the whole step. `CompiledStep` goes on from there, for its device."""

        def tell_hooks(compilation: Compilation) -> None:
            for hook in list(self.pass_hooks.values()):
                if compilation.shown_as:
                    hook.function(compilation.shown_as, Stage(compilation.program))

        tell_hooks(traced)
        return resume(traced, "probe", tell_hooks)

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned_of:
            warn(message)
            self._warned_of.add(topic or message)

    def _count_trace(self, kind: _Kind, settings: guards.Facts, state: Dependencies) -> None:
        self._traces_in_a_row += 1
        if self._traces_in_a_row < WARN_AFTER or not self._cache:
            return
        last = self._cache[-1]
        if kind.signature.types != last.kind.signature.types:
            cause = "the inputs' shapes or dtypes keep changing. Pad batches to a few fixed shapes."
        elif kind.signature != last.kind.signature:
            cause = (
                "a Python argument keeps changing. Pass a number as a tensor or a NumPy scalar, "
                "and a batch as a tuple, a dict or a dataclass."
            )
        else:
            old, new = [*last.step.settings, *last.facts], [*settings, *state.facts]
            changed = guards.first_difference(old, new) or "the device"
            line = state.names.lines.get(changed.partition("[")[0].rpartition(".")[2])
            cause = f"{changed} keeps changing. Keep a changing value in a buffer or an input."
            cause += locate(line) if line else ""
        self._warn_once(
            f"This graph compiles again on call after call, which is slow: {cause}", "slow"
        )


def _refuse_trained_inputs(inputs: list[Tensor], setup: Setup) -> None:
    if not set(setup.trained).isdisjoint(inputs):
        raise GraphError(
            "An input of this call is one of the optimizer's parameters. Inputs are data and get "
            "no gradient, so it would not be trained. Assign it to the graph in __init__ and use "
            f"that in build, or pass its .detach().{locate()}"
        )
