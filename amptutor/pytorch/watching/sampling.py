"""On a sampled step, every op of the forward pass and of the loop's own code passes through here.

The backward pass and the optimizers never do. Ops run exactly as they were called.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from amptutor.pytorch import internals
from amptutor.pytorch.watching.naming import users_line
from amptutor.pytorch.watching.ranges import HALF, PeakMeter
from amptutor.pytorch.watching.readback import is_plain
from amptutor.pytorch.watching.shield import Shield
from amptutor.pytorch.watching.updates import UPDATES, Updates

_MOST_OPS_OUTSIDE = 20_000  # After the last step, a script may go on to do anything.
_UNINITIALIZED = ("empty", "new_empty", "resize", "set")


class _OpKind(NamedTuple):
    name: str  # with no mark of being in place or on lists
    makes_values: bool
    is_in_place: bool
    is_on_lists: bool


@functools.cache
def _kind(op: Any) -> _OpKind:
    full_name = op.__name__.partition(".")[0]
    name = full_name.removeprefix("_foreach_").removesuffix("_")
    is_aten = getattr(op, "namespace", None) == "aten" and hasattr(op, "is_view")
    makes_values = is_aten and not op.is_view and not name.startswith(_UNINITIALIZED)
    makes_values &= "view" not in name
    return _OpKind(name, makes_values, full_name.endswith("_"), full_name.startswith("_foreach_"))


class Sampler(internals.CompilableDispatchMode):
    def __init__(self, modules: list[Any], updates: Updates | None) -> None:
        """With no `updates`, it looks for a fault: in every floating result, and not only half."""
        super().__init__()
        self.modules, self.updates, self.ranges = modules, updates, PeakMeter()
        self.is_in_forward = updates is None
        self.is_on = False
        self.ops_outside = self.weight_casts = 0
        self.shield = Shield()

    def turn(self, on: bool) -> None:
        if on != self.is_on:
            internals.set_dispatch_mode(self, on)
            self.is_on = on

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(op)
        self.ops_outside += not self.modules
        is_past_the_loop = self.ops_outside > _MOST_OPS_OUTSIDE and not self.modules
        if not kind.makes_values or is_past_the_loop or torch.jit.is_tracing():
            return op(*args, **kwargs)
        if kind.name == "_to_copy" and isinstance(args[0], torch.nn.Parameter):
            self.weight_casts += args[0].requires_grad and self.is_in_forward
        finishers = self.shield.run(self._prepare, kind, op, args, kwargs) or {}
        output = op(*args, **kwargs)
        self.shield.run(self._finish, kind, args[0] if kind.is_in_place else output, finishers)
        return output

    def _finish(self, kind: _OpKind, results: Any, finishers: dict[int, Any]) -> None:
        for place, result in enumerate(results if isinstance(results, list | tuple) else [results]):
            if is_plain(result) and result.is_floating_point() and result.numel():
                self._inspect(kind, result, is_main=place == 0)
                if finish := finishers.get(place):
                    finish(result)

    def _prepare(self, kind: _OpKind, op: Any, args: Any, kwargs: Any) -> dict[int, Any]:
        if self.updates is None or kind.name not in UPDATES or "out" in kwargs:
            return {}
        if not kind.is_on_lists:
            return {0: self.updates.prepare(kind.name, op, args, kwargs, self.modules)}
        count = len(args[0])
        if any(isinstance(value, torch.Tensor) and value.dim() for value in args):
            return {}  # a tensor of scalars, one for each entry

        def on_one(*values: Any, **options: Any) -> Any:
            lists = [
                [v] if isinstance(a, list | tuple) else v for a, v in zip(args, values, strict=True)
            ]
            output = op(*lists, **options)
            return values[0] if kind.is_in_place else output[0]

        rows = ([a[n] if isinstance(a, list | tuple) else a for a in args] for n in range(count))
        prepare = self.updates.prepare
        return {
            n: prepare(kind.name, on_one, row, kwargs, self.modules) for n, row in enumerate(rows)
        }

    def _inspect(self, kind: _OpKind, result: Any, *, is_main: bool) -> None:
        if result.is_meta or result.element_size() < 2:
            return
        is_half = result.dtype in HALF
        if self.updates is not None and is_half and not kind.is_in_place:
            self.updates.note_new(result)
        # An op's further results are statistics and workspaces, which may be left unwritten.
        if is_main and self.is_in_forward and (is_half or self.updates is None):
            self.ranges.measure(self.modules, kind.name, users_line(), result)


class Schedule:
    """Which steps are sampled. It reads no clock, so a run that repeats gives the same alerts."""

    LONGEST = 50

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._next = self._extra = self._latest = 0

    def is_due(self, step: int) -> bool:
        return step >= self._next

    def sampled(self, step: int, steps_left: float) -> None:
        """`steps_left` is until an overflow, if the trend holds."""
        if self._every is not None:
            self._next = (step // self._every + 1) * self._every
        else:
            self._next = step + int(max(1, min(step, self.LONGEST, max(5, steps_left / 8))))
        self._extra = self._extra + 1 if step == self._latest + 1 else 0
        self._latest = step

    def ask_for_next(self) -> None:
        """A suspicion needs a few steps in a row, but must not make every step a sampled one."""
        if self._extra < 3:
            self._next = self._latest + 1


class Sampling:
    """A sample is open from a step's first call of the model to the next step's."""

    def __init__(self, every: int | None) -> None:
        self.modules: list[Any] = []
        self.schedule = Schedule(every)
        self.updates = Updates()
        self._sampler = Sampler(self.modules, self.updates)
        self.ranges, self.shield = self._sampler.ranges, self._sampler.shield
        self.step: int | None = None

    @property
    def is_open(self) -> bool:
        return self.step is not None

    def open(self, step: int) -> None:
        self.step = step
        self.updates.step += 1
        self._sampler.ops_outside = self._sampler.weight_casts = 0

    @property
    def weight_casts(self) -> int:
        """Of the weights that train, in this sample."""
        return self._sampler.weight_casts

    def turn(self, on: bool, *, in_forward: bool = False) -> None:
        if self.step is not None or self._sampler.is_on:
            self._sampler.is_in_forward = in_forward
            self._sampler.turn(on and self.is_open)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_on = self._sampler.is_on
        self._sampler.turn(False)
        try:
            yield
        finally:
            self._sampler.turn(was_on and self.is_open)
