"""The exercises on timing a GPU and on choosing a format for it."""

import math
from collections.abc import Callable

import amptutor as flow
from amptutor.backends.cuda.products import has_tensor_cores
from amptutor.lessons.checking import exercise, given, require

_COMPILE_SECONDS, _STEP_SECONDS, _QUEUE_SECONDS = 3.0, 0.02, 1e-6


class _PretendGraph:
    """A queue with two clocks: the host's, and the time at which the device will be done."""

    def __init__(self) -> None:
        self.now = self.done_at = 0.0
        self.calls = 0
        self.readings: list[tuple[int, bool]] = []  # the calls so far, and whether all were done

    def __call__(self, *batch: object) -> None:
        self.now += _QUEUE_SECONDS if self.calls else _COMPILE_SECONDS
        self.done_at = max(self.done_at, self.now) + _STEP_SECONDS
        self.calls += 1

    def flush(self) -> None:
        self.now = max(self.now, self.done_at)

    def clock(self) -> float:
        self.readings.append((self.calls, self.now >= self.done_at))
        return self.now


@exercise
def check_timing(time_a_step: Callable[..., float]) -> str:
    """A benchmark that leaves out the compilation, and waits at both ends."""
    graph = _PretendGraph()
    seconds = given(time_a_step(graph, (None, None), graph.clock))
    require(len(graph.readings) >= 2, "Read `clock()` before and after the steps.")
    (calls_before, idle_before), *_, (_, idle_after) = graph.readings
    found = f"You measure {1000 * seconds:.3g} ms, and a step takes {1000 * _STEP_SECONDS:g}."
    require(calls_before, f"{found} The first call, which compiles, is inside your clock.")
    require(idle_after, f"{found} Your clock stops while steps are still in the queue.")
    require(idle_before, f"{found} Your clock starts while the warm-up step is still running.")
    require(
        math.isclose(seconds, _STEP_SECONDS, rel_tol=0.01),
        f"{found} Divide by the number of steps that you timed.",
    )
    return f"{1000 * seconds:.3g} ms: the device's time, with no compilation in it."


@exercise
def check_choice(choose: Callable[[tuple[int, int]], tuple[flow.DType, object]]) -> str:
    """bfloat16 where tensor cores take it, and else float16 with a dynamic scale."""
    for capability in [(7, 5), (8, 0), (8, 6), (9, 0), (10, 0)]:
        dtype, scaler = given(choose(capability))
        where = f"At capability {capability}"
        require(has_tensor_cores(capability, dtype), f"{where}, {dtype} gets no tensor cores.")
        if has_tensor_cores(capability, flow.bfloat16):
            require(dtype is flow.bfloat16, f"{where}, a format that needs no scaler is as fast.")
            require(scaler is None, f"{where}, bfloat16 has float32's range. Drop the scaler.")
        else:
            require(
                isinstance(scaler, flow.amp.GradScaler),
                f"{where}, float16 is right, but small gradients underflow without a `GradScaler`.",
            )
    return "float16 with a scaler before Ampere, and bfloat16 from there on."
