"""A first look at speed, with the contenders of `amptutor bench`, which measures with more care."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from amptutor.bench import contenders
from amptutor.bench.race import has_pytorch
from amptutor.bench.workloads import WORKLOADS
from amptutor.doctor import Check, CheckResult
from amptutor.formats.dtypes import DType, float16, float32

_SMALL, _LARGE = "wide-mlp", "resnet50-16"
_TURNS, _TURN_SECONDS = 3, 0.2
# In seconds. On a slower device, the large workload would take many minutes.
_SLOWEST_SMALL_STEP = 0.02


def checks(device: str) -> Iterator[Check]:
    small_steps: list[float] = []
    for name in (_SMALL, _LARGE):
        yield f"speed of {name}", partial(_measure, name, device, small_steps)


def _seconds_per_step(contender: contenders.Contender) -> float:
    def turn(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            loss = contender.step()
        if not math.isfinite(loss.item()):
            raise ArithmeticError(f"the loss became {loss.item()}")
        return (time.perf_counter() - start) / count

    turn(1)  # It compiles.
    count = math.ceil(_TURN_SECONDS / turn(1))
    return statistics.median(turn(count) for _ in range(_TURNS))


def _measure(name: str, device: str, small_steps: list[float]) -> CheckResult:
    if name == _LARGE and min(small_steps, default=0) > _SLOWEST_SMALL_STEP:
        reason = (
            f"Not run: a step of {_SMALL} took {1e3 * min(small_steps):.0f} ms. Is the GPU busy?"
        )
        return CheckResult("missing", "", reason)
    workload = WORKLOADS[name]
    dtypes: tuple[DType, ...] = (float32, float16)
    makers: dict[str, Callable[[], contenders.Contender]] = {
        f"amptutor {dtype}": partial(contenders.training, workload, dtype, device, first_call=0)
        for dtype in dtypes
    }
    if has_pytorch(device):
        from amptutor.bench import pytorch

        for half in (None, "float16"):
            makers[f"PyTorch eager {half or 'float32'}"] = partial(
                pytorch.training, workload, half=half, captured=False, device=device
            )
    seconds = {label: _seconds_per_step(make()) for label, make in makers.items()}
    if name == _SMALL:
        small_steps += seconds.values()
    detail = ", ".join(f"{label} {1e3 * value:.3g} ms" for label, value in seconds.items())
    return CheckResult("ok", "", detail, figures=seconds)
