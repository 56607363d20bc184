"""`nn.Graph`: write one step in `build`, and the graph compiles and runs all of it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from amptutor.amp.scaler import Scaler
from amptutor.compiler.setup import Counters, Setup
from amptutor.frontend import Tensor, conversion, creation, state, tracing
from amptutor.ir import regions
from amptutor.layers.module import Module, describe_tree
from amptutor.nn import debugging
from amptutor.nn.graph_config import GraphConfig
from amptutor.nn.graph_source import GraphSource
from amptutor.observe import display
from amptutor.observe.events import HookHandle, StepEvent
from amptutor.observe.measurements import TensorStatistics
from amptutor.observe.plan import Plan
from amptutor.observe.stage import Stage
from amptutor.optim.optimizer import Optimizer
from amptutor.optim.schedule import LRScheduler
from amptutor.ranks.world import world
from amptutor.runtime import graph_state
from amptutor.runtime.compiled_step import CompiledStep
from amptutor.runtime.events import Hook
from amptutor.runtime.executor import Executor
from amptutor.runtime.histories import Histories
from amptutor.runtime.members import Members, Optimization
from amptutor.runtime.seeds import GraphSeed
from amptutor.support.checks import check_integer
from amptutor.support.errors import GraphError
from amptutor.support.source import warn


class _Parts:
    """The graph's own members, under one name so that a subclass's attributes cannot clash."""

    def __init__(self) -> None:
        self.config = GraphConfig()
        self.optimizations: list[Optimization] = []
        self.scaler: Scaler | None = None
        self.counters = Counters.start()
        self.histories = Histories()
        self.executor = Executor()
        self.has_seed = False
        self.seed = GraphSeed()
        self.debug_level = -1

    def next_seed(self) -> int:
        """That of the next call's dropout masks."""
        return int(self.counters.seed.item()) if self.has_seed else self.seed.value(take=False)


class Graph:
    """Subclass it, assign modules in `__init__`, write `build`, and call the instance.

    `build` runs once for each kind of input, on tracers, to record its ops. With an optimizer,
    each call then runs a whole training step: forward, backward from `loss.backward()`, loss
    scaling, the update and the schedule. Modules, optimizers and scalers keep their own state,
    so eager code and other graphs always see the same weights.
    """

    def __init__(self) -> None:
        self.__dict__["_graph_parts"] = _Parts()

    @property
    def _parts(self) -> _Parts:
        if "_graph_parts" not in self.__dict__:
            raise GraphError(
                f"{type(self).__name__}.__init__ must call super().__init__() before anything else."
            )
        parts: _Parts = self.__dict__["_graph_parts"]
        return parts

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self._parts  # noqa: B018
        elif callable(value) and hasattr(value, "state_dict") and conversion.pytorch_hint(value):
            raise TypeError(f"{name} must be an amptutor module.{conversion.pytorch_hint(value)}")
        if name in ("config", "training", "device", "grad_scaler", "is_compiled"):
            raise GraphError(f"nn.Graph uses the name {name!r}. Give your attribute another one.")
        tracing.refuse_carrying_over(name, self.__dict__.get(name), value)
        object.__setattr__(self, name, value)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name):
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and hasattr(Module, name):
                message += f". A graph only binds its modules: use model.{name}, and it follows."
            raise AttributeError(message, name=name, obj=self)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """One step, written on tensors. To train, call `backward` on the loss."""
        raise GraphError(
            f"{type(self).__name__} has no build method. Define `def build(self, x, ...)`, "
            "which is to a graph what forward is to a module."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracing.refuse_inside_build("A graph was called", "Call its modules instead.")
        if (scope := regions.current.recipe) and scope.recipe != self.config.recipe:
            warn("use_recipe does not reach into a graph. Call graph.config.set_recipe instead.")
        return self._parts.executor.call(self, args, kwargs)

    # Setting up

    @property
    def config(self) -> GraphConfig:
        return self._parts.config

    def add_optimizer(self, optim: Optimizer, *, lr_sch: LRScheduler | None = None) -> None:
        """Makes this a training graph. It advances `lr_sch` once for each applied update."""
        tracing.refuse_inside_build("add_optimizer was called", "Call it in __init__.")
        if not isinstance(optim, Optimizer):
            raise TypeError(f"optim must be an optimizer of amptutor.optim, but got {type(optim)}.")
        if lr_sch is not None and not isinstance(lr_sch, LRScheduler):
            raise TypeError(f"lr_sch must be one of optim.lr_scheduler, but got {type(lr_sch)}.")
        if lr_sch is not None and lr_sch.optimizer is not optim:
            raise ValueError("lr_sch belongs to another optimizer. Make it for this one.")
        if not set(self._members().setup.trained).isdisjoint(optim._parameters()):
            raise ValueError(
                "This optimizer has parameters that the graph already updates. Give each "
                "parameter to one optimizer, or make a new graph for the new optimizer."
            )
        if lr_sch is not None:
            lr_sch._take_charge()
            optim._drivers.append(weakref.ref(self))
        self._parts.optimizations.append(Optimization(optim, lr_sch is not None))

    def set_grad_scaler(self, scaler: Scaler | None = None) -> None:
        """Sets the `amp.GradScaler` or `amp.StaticGradScaler` that the graph schedules."""
        tracing.refuse_inside_build("set_grad_scaler was called", "Call it in __init__.")
        if scaler is not None and not isinstance(scaler, Scaler):
            raise TypeError(
                f"Expected amp.GradScaler(...) or StaticGradScaler, but got {scaler!r}."
            )
        self._parts.scaler = scaler

    @property
    def grad_scaler(self) -> Scaler | None:
        return self._parts.scaler

    @property
    def training(self) -> bool:
        """Whether the graph has an optimizer."""
        return bool(self._parts.optimizations)

    @property
    def is_compiled(self) -> bool:
        return self._parts.executor.latest is not None

    @property
    def device(self) -> str:
        """Where the parameters are, and so where the graph runs."""
        latest = self._parts.executor.latest
        backend = self._members().backend() or (latest.backend if latest else None)
        return backend.device if backend else "cpu"

    def _guarded_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_graph_parts"}

    def _members(self) -> Members:
        parts, config = self._parts, self.config
        scaler = parts.scaler if parts.scaler and parts.scaler.is_enabled() else None
        setup = Setup(
            counters=parts.counters,
            amp_dtype=config.amp_dtype,
            policy=config.policy,
            recipe=config.recipe,
            optimizers=tuple(optimization.frozen() for optimization in parts.optimizations),
            scaling=scaler._scaling() if scaler else None,
            accumulation_steps=config.gradient_accumulation_steps,
            place=world.known_place() if config._data_parallel else None,
            fusion=config._fusion,
        )
        attributes = {n: v for n, v in vars(self).items() if isinstance(v, Module | Tensor)}
        return Members(self, attributes, tuple(parts.optimizations), scaler, parts.histories, setup)

    @property
    def _step_source(self) -> GraphSource:
        return GraphSource(self)

    def _follow_seed(self) -> None:
        if not self._parts.has_seed:
            seed = self._parts.seed.value(take=True)
            state.write([(self._parts.counters.seed, creation.tensor(seed))])

    def _before_launch(self) -> None:
        for optimizer, _ in self._parts.optimizations:
            if optimizer._schedule is not None:
                optimizer._schedule._before_graph_call()

    def _before_running(self, step: CompiledStep) -> None:
        self._follow_seed()
        self._parts.has_seed = True
        if self.training and world.place.size > 1 and self.config._data_parallel is None:
            warn(
                "Each rank trains this graph by itself. Call graph.config.enable_data_parallel(), "
                "or pass it mode=False if that is meant."
            )
        if self._parts.debug_level >= 0:
            print(debugging.describe(type(self).__name__, step, self._parts.debug_level))

    # Looking inside

    def explain(self, *args: Any, **kwargs: Any) -> Plan:
        """Traces and colors these inputs, without running. With none, describes the latest call."""
        plan = Plan(self._step_source.observe((args, kwargs)))
        display.show_if_discarded(plan, sys._getframe(1))
        return plan

    def recompile(self) -> None:
        """Traces `build` again at the next call. It is for changes that a graph cannot see."""
        tracing.refuse_inside_build("recompile was called", "Call it between calls of the graph.")
        with self._parts.executor.lock:
            self._parts.executor.forget()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "A graph cannot be copied or pickled. Save graph.state_dict() with amptutor.save, and "
            "give it to a new graph's load_state_dict."
        )

    def __del__(self) -> None:
        # Guards refer back to the graph's attributes, and would keep its memory alive.
        if parts := self.__dict__.get("_graph_parts"):
            parts.executor.forget()

    def debug(self, v_level: int = 0) -> None:
        """Prints each compilation from the next call on.

        0 lists the passes, 1 adds each op's precision, 2 the whole step, and 3 every stage and
        the kernels. -1 or False turns it off.
        """
        level = int(v_level) - 1 if isinstance(v_level, bool) else v_level
        self._parts.debug_level = check_integer("v_level", level, at_least=-1)
        if level >= 0:
            self.recompile()

    def _register(self, hooks: dict[object, Hook], hook: Hook) -> HookHandle:
        """The hook is called for steps that start after it is registered and before its removal."""
        if not callable(hook.function):
            raise TypeError(f"A hook must be a function, but got {hook.function!r}.")
        self.flush()
        key = object()
        hooks[key] = hook

        def remove() -> None:
            try:
                self.flush()
            finally:
                del hooks[key]

        return HookHandle(remove)

    def register_pass_hook(self, fn: Callable[[str, Stage], object]) -> HookHandle:
        """Calls `fn(name, stage)` after each compiler pass."""
        return self._register(self._parts.executor.pass_hooks, Hook(fn))

    def register_step_hook(self, fn: Callable[[StepEvent], object]) -> HookHandle:
        """Calls `fn(event)` once for each training call, in order; on a GPU, perhaps late."""
        return self._register(self._parts.executor.events.step_hooks, Hook(fn))

    def register_tensor_hook(
        self, fn: Callable[[int, tuple[TensorStatistics, ...]], object], every: int = 1
    ) -> HookHandle:
        """Calls `fn(step, stats)` for each step that `every` divides. Other steps cost no more."""
        hook = Hook(fn, check_integer("every", every, at_least=1))
        return self._register(self._parts.executor.events.tensor_hooks, hook)

    def flush(self) -> None:
        """Waits for the device, and delivers all events that are still on their way."""
        with self._parts.executor.lock:
            self._parts.executor.events.deliver(wait=True)

    def inject_overflow(self) -> None:
        """Puts a real inf into the next step's gradients. With no scaler it reaches the weights."""
        if not self.training:
            raise GraphError("Only a training graph has gradients. Call add_optimizer first.")
        with self._parts.executor.lock:
            state.write([(self._parts.counters.inject, creation.tensor(True))])

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that an exact resume needs. A module's state is under its name."""
        with self._parts.executor.lock:
            self.flush()
            self._follow_seed()
            if (latest := self._parts.executor.latest) is not None:
                graph_state.warn_of_unsaved_state(latest.compilation)
            return graph_state.save_state(self._members(), self._parts.scaler)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads everything, or raises `CheckpointError` and changes nothing."""
        parts = self._parts
        with parts.executor.lock:
            self.flush()
            graph_state.load_state(self._members(), parts.scaler, state_dict)
            parts.has_seed = True
            parts.executor.events.calls_seen = parts.counters.calls.item()

    def __repr__(self) -> str:
        held, latest = self._members(), self._parts.executor.latest
        members: dict[str, object] = {"config": self.config}
        members |= {n: v if isinstance(v, Module) else v._type for n, v in held.attributes.items()}
        for number, (optimizer, _) in enumerate(held.optimizations):
            members[f"optimizer {number}"] = optimizer
            if optimizer._schedule is not None:
                members[f"scheduler {number}"] = optimizer._schedule
        if self.grad_scaler is not None:
            members["scaler"] = self.grad_scaler
        members |= debugging.describe_dtypes(held, latest)
        mode = "training" if self.training else "inference"
        return describe_tree(type(self).__name__, f"{mode}, on {self.device}", members)
