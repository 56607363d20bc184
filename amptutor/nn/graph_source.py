"""A graph as a step source: all that views and verdicts see of the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from amptutor.amp.policy_code import UserNames
from amptutor.formats.dtypes import float16, float32
from amptutor.frontend import tracing
from amptutor.inspection.operands import capture_operands
from amptutor.inspection.replay import GraphReplayer
from amptutor.inspection.steps import GraphStep
from amptutor.nn.debugging import needs_arguments
from amptutor.observe.blocks import LayerOperand
from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.ranges import Ranges
from amptutor.observe.sources import Arguments, DelayedScaleHook, HeadroomHook, StepSource
from amptutor.runtime.events import Hook
from amptutor.support.errors import GraphError
from amptutor.support.names import user_namespaces

if TYPE_CHECKING:
    from amptutor.nn.graph import Graph


@dataclass(frozen=True)
class GraphSource(StepSource):
    graph: Graph

    @property
    def device(self) -> str:
        return self.graph.device

    @property
    def precision(self) -> str:
        dtype, scaler = self.graph.config.amp_dtype or float32, self.graph.grad_scaler
        parts = [str(dtype)]
        if scaler is not None and scaler.is_enabled():
            parts.append("scaled")
        elif dtype is float16:
            parts.append("unscaled")
        if (recipe := self.graph.config.recipe) is not None:
            parts.append(recipe.name)
        return ", ".join(parts)

    @property
    def diagnose_call(self) -> str:
        names = UserNames.around(lambda value: value is self.graph, user_namespaces())
        return f"{names.flow}.diagnose({names.graph}, *batch)"

    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle:
        return self.graph.register_step_hook(fn)

    def register_headroom_hook(self, fn: HeadroomHook) -> HookHandle:
        hooks = self.graph._parts.executor.events.headroom_hooks
        return self.graph._register(hooks, Hook(fn))

    def register_delayed_scale_hook(self, fn: DelayedScaleHook) -> HookHandle:
        hooks = self.graph._parts.executor.events.delayed_scale_hooks
        return self.graph._register(hooks, Hook(fn))

    def register_reset_hook(self, fn: Callable[[int], object]) -> HookHandle:
        return self.graph._register(self.graph._parts.executor.events.reset_hooks, Hook(fn))

    def flush(self) -> None:
        self.graph.flush()

    def observe(self, call: Arguments) -> GraphStep:
        graph, executor = self.graph, self.graph._parts.executor
        if not any(call) and executor.latest is not None:
            return GraphStep(executor.latest.compilation)
        if not any(call) and needs_arguments(graph.build):
            raise GraphError(
                "This graph has not been called yet. Pass a batch: graph.explain(x, y)."
            )
        return GraphStep(executor.explain(graph, *call))

    @contextmanager
    def replayer(self, calls: Sequence[Arguments]) -> Iterator[GraphReplayer]:
        tracing.refuse_inside_build("diagnose was called", "Call it on the graph, from outside.")
        parts = self.graph._parts
        with parts.executor.lock:
            seed = parts.next_seed()
            yield GraphReplayer(self.graph._members(), seed, calls)

    def ranges(self, call: Arguments) -> Ranges:
        with self.replayer([call]) as replayer:
            return replayer.ranges()

    def operands(self, call: Arguments) -> list[LayerOperand]:
        tracing.refuse_inside_build("A widget was made", "Make it of the graph, from outside.")
        graph, parts = self.graph, self.graph._parts
        if not any(call) and needs_arguments(graph.build):
            raise TypeError("The tensors come from a step. Pass a batch after the graph.")
        with parts.executor.lock:
            return capture_operands(graph._members(), parts.next_seed(), call)

    def trainable(self) -> TrainableGraph:
        return TrainableGraph(self.graph)

    def check_trains(self) -> None:
        if not self.graph.training:
            raise ValueError(
                f"{type(self.graph).__name__} has no optimizer, so it takes no steps to show. "
                "Call add_optimizer first."
            )


@dataclass(frozen=True)
class TrainableGraph:
    graph: Graph

    @property
    def skips_overflows(self) -> bool:
        scaling = self.graph._members().setup.scaling
        return scaling is not None and scaling.rule is not None

    def __call__(self, *inputs: Any) -> Any:
        return self.graph(*inputs)

    def flush(self) -> None:
        self.graph.flush()

    def inject_overflow(self) -> None:
        self.graph.inject_overflow()

    def state_dict(self) -> dict[str, Any]:
        return self.graph.state_dict()

    def reset(self, state_dict: dict[str, Any]) -> None:
        self.graph.load_state_dict(state_dict)
        events = self.graph._parts.executor.events
        for hook in list(events.reset_hooks.values()):
            hook.function(events.next_call)
