"""A schedule is a closed form: the learning rate as a function of its base and a position t.

With no hidden history, the same tensor code serves eager mode and the graph, and a skipped step
holds the schedule simply by not advancing t. Only the user's own Python function cannot be traced:
for that, the host computes the learning rate before each call, and the graph reads it as state.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

from amptutor.formats.dtypes import float64, int64
from amptutor.frontend import Tensor, state, tracing
from amptutor.optim.groups import refuse_reading_lr
from amptutor.optim.optimizer import Optimizer
from amptutor.support.errors import CheckpointError, GraphError


class LRScheduler(ABC):
    """The base of the schedulers. An optimizer follows the one that was made for it last.

    In eager code t counts `step()` calls. Passed to a graph as `lr_sch`, it counts applied updates.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        """Subclasses check and store their settings first, so a mistake leaves no trace."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Expected an optimizer, but got {type(optimizer).__name__}.")
        self.optimizer = optimizer
        self._position = state.variable(0, int64)
        self._host_lrs: dict[Tensor, Tensor] = {}  # by each group's base lr
        self._take_charge()

    def _take_charge(self) -> None:
        self.optimizer._schedule = self

    @abstractmethod
    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        """Both arguments are float64 scalars."""

    def _current_lr(self, base: Tensor) -> Tensor:
        return self._lr(base, self._position.to(base.device, float64))

    def _inner(self) -> tuple[LRScheduler, ...]:
        """The schedules that this one is made of."""
        return ()

    def _runs_python(self) -> bool:
        return any(schedule._runs_python() for schedule in self._inner())

    def _host_lr(self, base: Tensor) -> Tensor:
        """Where a graph finds a group's lr, if this schedule runs Python."""
        if base not in self._host_lrs:
            with tracing.active(None):
                self._host_lrs[base] = state.variable(0.0, float64)
        return self._host_lrs[base]

    def _before_graph_call(self) -> None:
        if self._runs_python():
            bases = [group.base_lr for group in self.optimizer.param_groups]
            with tracing.outside_regions():
                state.write([(self._host_lr(base), self._current_lr(base)) for base in bases])

    def _frozen(self) -> Self:
        """A copy with the same position and no optimizer, which later edits do not reach."""
        frozen = object.__new__(type(self))
        for name, value in vars(self).items():
            if name != "optimizer":
                setattr(frozen, name, _for_schedules(LRScheduler._frozen, value))
        return frozen

    def _settings(self) -> dict[str, Any]:
        return {
            name: _for_schedules(LRScheduler._describe, value)
            for name, value in vars(self).items()
            if not name.startswith("_") and name != "optimizer"
        }

    def _describe(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"{type(self).__name__}({shown})"

    @property
    def last_step(self) -> int:
        """The position t."""
        return int(self._position.item())

    def get_last_lr(self) -> list[float]:
        """Each group's learning rate for the next update."""
        refuse_reading_lr()
        with tracing.outside_regions():
            return [self._current_lr(group.base_lr).item() for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Advances t by one."""
        if tracing.current.trace is not None or any(graph() for graph in self.optimizer._drivers):
            raise GraphError(
                "A graph advances its scheduler by itself, once for each applied update. Pass it "
                "to add_optimizer as lr_sch, and remove the call of step(). To step it by hand "
                "between calls, leave out lr_sch."
            )
        if self.optimizer._schedule is not self:
            raise RuntimeError(
                f"The optimizer follows {self.optimizer._schedule}, which was made later. "
                "Call step() on that one only."
            )
        state.write([(self._position, self._position + 1)])

    def state_dict(self) -> dict[str, Any]:
        """The position. The base learning rates belong to the optimizer's state."""
        return {"type": type(self).__name__, "last_step": self.last_step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes up the saved position. The settings stay those of this scheduler."""
        state.restore(self._loading(state_dict))

    def _loading(self, saved: Mapping[str, Any]) -> state.Restoration:
        name = type(self).__name__
        if (kind := state.saved_entry(saved, "type", name)) != name:
            raise CheckpointError(f"The saved state is a {kind}'s. Load it into one, not a {name}.")
        position = state.saved_count(saved, "last_step", name)
        return state.Restoration([(self._position, position)], [])

    def __repr__(self) -> str:
        return self._describe()


def _for_schedules(function: Callable[[LRScheduler], object], setting: object) -> object:
    """Applies `function` to a setting that is a schedule, or a tuple of them."""
    if isinstance(setting, tuple):
        return tuple(_for_schedules(function, each) for each in setting)
    return function(setting) if isinstance(setting, LRScheduler) else setting
