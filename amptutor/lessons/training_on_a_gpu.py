"""The exercises on timing a GPU and on choosing a format for it."""

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import amptutor as flow
from amptutor.amp.scaler import Scaler
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    given_as,
    given_number,
    require,
)

_QUEUE_SECONDS = 1e-6
_COMPILE_SECONDS = 3.0


class _PretendGraph:
    """A queue with two clocks: the host's, and the time at which the device will be done."""

    def __init__(
        self, step: float, *, compilation: float = _COMPILE_SECONDS, queues: bool = True
    ) -> None:
        self.step, self.compilation, self.queues = step, compilation, queues
        self.now = self.done_at = 100.0  # A clock does not start at zero.
        self.calls = 0
        self.calls_at_readings: list[int] = []

    def __call__(self, *batch: object) -> "_PretendLoss":
        require(len(batch) == 2, "The graph takes `x` and `y`. Call it as `graph(*batch)`.")
        self.calls += 1
        # The first call is slow on the device too, or many timed steps would hide its leftover.
        self.now += self.compilation / 2 + _QUEUE_SECONDS
        self.done_at = max(self.done_at, self.now) + self.compilation / 2 + self.step
        self.compilation = 0.0
        if not self.queues:
            self.flush()
        return _PretendLoss(self)

    def flush(self) -> None:
        self.now = max(self.now, self.done_at)

    def clock(self) -> float:
        self.calls_at_readings.append(self.calls)
        return self.now

    def timed_by(self, time_a_step: Callable[..., float]) -> float:
        with mock.patch.object(flow.cuda, "synchronize", lambda device=None: self.flush()):
            seconds = time_a_step(self, (None, None), self.clock)
        require(seconds is not None, "`time_a_step` returns nothing. Return the seconds.")
        return given_number(seconds)


class _PretendLoss:
    """Reading it waits for the device, as reading a tensor on a GPU does."""

    def __init__(self, graph: _PretendGraph) -> None:
        self._graph = graph

    def item(self) -> float:
        self._graph.flush()
        return 1.0

    __float__ = tolist = item

    def cpu(self) -> flow.Tensor:
        return flow.tensor(self.item())

    def numpy(self) -> Any:
        return self.cpu().numpy()

    def to(self, target: object = None, *, device: object = None) -> "flow.Tensor | _PretendLoss":
        return self.cpu() if "cpu" in (target, device) else self

    def _queued(self, *other: object) -> "_PretendLoss":
        return self  # An op on the device joins the queue, and waits for nothing.

    detach = clone = mean = sum = _queued
    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _queued

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __repr__(self) -> str:
        return repr(self.cpu())


@exercise
def check_timing(time_a_step: Callable[..., float]) -> str:
    """A benchmark that leaves out the compilation, and waits at both ends."""
    for step in (0.02, 0.005):
        graph = _PretendGraph(step)
        seconds = graph.timed_by(time_a_step)
        readings = graph.calls_at_readings
        require(len(readings) >= 2, "Read `clock()` before and after the steps.")
        require(readings[0] < readings[-1], "No step runs between your readings of `clock()`.")
        if math.isclose(seconds, step, rel_tol=0.01):
            continue
        # A cause is named only if the answer is right without it, and wrong with it.
        found = f"You measure {seconds:.3g} seconds, and a step takes {step:g}."
        for compilation, mistake in [
            (0, "Return seconds: the end minus the start, divided by the number of steps timed."),
            (_COMPILE_SECONDS, "The first call, which compiles, is inside your clock."),
        ]:
            unqueued = _PretendGraph(step, compilation=compilation, queues=False)
            is_right = math.isclose(unqueued.timed_by(time_a_step), step, rel_tol=0.01)
            require(is_right, f"{found} {mistake}")
        require(seconds > step, f"{found} Your clock stops while steps are still in the queue.")
        raise Mistake(f"{found} Your clock starts while an earlier step is still running.")
    return "That is the device's time, with no compilation in it."


@exercise
def check_choice(choose: Callable[[tuple[int, int]], tuple[flow.DType, object]]) -> str:
    """bfloat16 where tensor cores take it, and else float16 with a dynamic scale."""
    for capability in [(7, 5), (7, 0), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)]:
        answer = given(choose(capability))
        where = f"At capability {capability}"
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        require(
            is_pair, f"{where} it returns `{answer!r}`. Return a dtype and a scaler, or `None`."
        )
        dtype, scaler = answer
        given_as(dtype, flow.DType, "a dtype such as `flow.float16`, and then a scaler")
        require(
            scaler is None or isinstance(scaler, Scaler),
            f"{where}, `{scaler!r}` is no scaler. Make one by calling `flow.amp.GradScaler()`.",
        )
        scales = isinstance(scaler, Scaler) and scaler.is_enabled()
        if capability >= (8, 0):
            require(
                dtype is flow.bfloat16,
                f"{where} you choose {dtype}, but tensor cores take a half format that needs no "
                "scaler.",
            )
            require(not scales, f"{where}, bfloat16 has float32's range. Drop the scaler.")
        else:
            require(dtype is flow.float16, f"{where}, {dtype} gets no tensor cores.")
            require(scales, f"{where}, float16 is right, but unscaled gradients can underflow.")
            require(
                isinstance(scaler, flow.amp.GradScaler),
                f"{where}, float16 is right, but a fixed scale cannot back off from an overflow.",
            )
    return "float16 with a scaler before Ampere, and bfloat16 from there on."
