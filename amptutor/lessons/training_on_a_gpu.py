"""The exercises on timing a GPU and on choosing a format for it."""

import math
from collections.abc import Callable
from typing import Any

import amptutor as flow
from amptutor.amp.scaler import Scaler
from amptutor.backends.cuda.products import has_tensor_cores
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    given_as,
    given_number,
    require,
)

_QUEUE_SECONDS = 1e-6


class _PretendGraph:
    """A queue with two clocks: the host's, and the time at which the device will be done."""

    def __init__(self, step: float, *, compilation: float = 3.0, queues: bool = True) -> None:
        self.step, self.compilation, self.queues = step, compilation, queues
        self.now = self.done_at = 0.0
        self.idle_at_readings: list[bool] = []

    def __call__(self, *batch: object) -> "_PretendLoss":
        self.now += self.compilation + _QUEUE_SECONDS
        self.compilation = 0.0
        self.done_at = max(self.done_at, self.now) + self.step
        if not self.queues:
            self.flush()
        return _PretendLoss(self)

    def flush(self) -> None:
        self.now = max(self.now, self.done_at)

    def clock(self) -> float:
        self.idle_at_readings.append(self.now >= self.done_at)
        return self.now

    def timed_by(self, time_a_step: Callable[..., float]) -> float:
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

    def detach(self) -> "_PretendLoss":
        return self

    def __repr__(self) -> str:
        return repr(self.cpu())


@exercise
def check_timing(time_a_step: Callable[..., float]) -> str:
    """A benchmark that leaves out the compilation, and waits at both ends."""
    for step in (0.02, 0.005):
        graph = _PretendGraph(step)
        seconds = graph.timed_by(time_a_step)
        require(len(graph.idle_at_readings) >= 2, "Read `clock()` before and after the steps.")
        if math.isclose(seconds, step, rel_tol=0.01):
            continue
        # A cause is named only if taking it away changes what the answer measures.
        found = f"You measure {seconds:.3g} seconds, and a step takes {step:g}."
        precompiled = _PretendGraph(step, compilation=0).timed_by(time_a_step)
        require(
            math.isclose(seconds, precompiled, rel_tol=0.01),
            f"{found} The first call, which compiles, is inside your clock.",
        )
        unqueued = _PretendGraph(step, queues=False).timed_by(time_a_step)
        if not math.isclose(seconds, unqueued, rel_tol=0.005):
            require(
                graph.idle_at_readings[-1],
                f"{found} Your clock stops while steps are still in the queue.",
            )
            raise Mistake(f"{found} Your clock starts while an earlier step is still running.")
        raise Mistake(f"{found} Return seconds, divided by the number of steps that you timed.")
    return "That is the device's time, with no compilation in it."


@exercise
def check_choice(choose: Callable[[tuple[int, int]], tuple[flow.DType, object]]) -> str:
    """bfloat16 where tensor cores take it, and else float16 with a dynamic scale."""
    for capability in [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)]:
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
        if has_tensor_cores(capability, flow.bfloat16):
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
