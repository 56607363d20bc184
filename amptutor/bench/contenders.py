"""Our side of each comparison: a step that can be timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amptutor import amp, nn, optim
from amptutor.backends import get_backend
from amptutor.bench.workloads import (
    LOSS_SCALE,
    MAXOUT_SHAPE,
    MOMENTUM,
    RATE,
    Workload,
    loss_function,
)
from amptutor.formats.dtypes import DType, float16, float32
from amptutor.frontend import Tensor, creation
from amptutor.runtime.graph_state import COUNTERS


class Contender(NamedTuple):
    step: Callable[[], Any]  # Its result has `item()`, which waits for the device.
    describe: Callable[[], str]
    device_bytes: Callable[[], int | None]  # on a GPU, the peak since `forget_peak`
    forget_peak: Callable[[], None]


def _contender(graph: nn.Graph, step: Callable[[], Any], device: str) -> Contender:
    def describe() -> str:
        compiled = graph._parts.executor.latest
        assert compiled is not None
        return f"{get_backend(device).describe()}, {compiled.kernels} kernels"

    def on_pool(function: Callable[[Any], Any]) -> Any:
        if device == "cpu":
            return None
        import cupy

        with cupy.cuda.Device(get_backend(device).dlpack_device()[1]):  # Each has its own pool.
            return function(cupy.get_default_memory_pool())

    return Contender(
        step,
        describe,
        lambda: on_pool(lambda pool: int(pool.total_bytes())),
        lambda: on_pool(lambda pool: pool.free_all_blocks()),
    )


def training(
    workload: Workload, dtype: DType, device: str, first_call: int, recipe: str | None = None
) -> Contender:
    model, *batch = workload.set_up()
    x, y = (creation.tensor(array, device=device) for array in batch)
    graph = nn.TrainGraph(
        model.to(device),
        loss_function(nn.functional),
        optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM),
        scaler=amp.GradScaler(init_scale=LOSS_SCALE) if dtype is float16 else None,
        amp=None if dtype is float32 else dtype,
        recipe=recipe,
    )
    if first_call:
        state = graph.state_dict()
        state[COUNTERS]["calls"] = first_call
        graph.load_state_dict(state)
    graph.config.enable_data_parallel(workload.ranks > 1)
    return _contender(graph, lambda: graph(x, y), device)


class _Maxout(nn.Graph):
    """The input is held by the graph, so that no call copies it in."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(x, requires_grad=False)

    def build(self) -> tuple[Tensor, Tensor]:
        result = nn.functional.maxout(self.x, groups=2, axis=1)
        return result, result[0, 0, 0, 0]


def maxout(dtype: DType, device: str) -> Contender:
    values = np.random.default_rng(0).standard_normal(MAXOUT_SHAPE, np.float32)
    graph = _Maxout(creation.tensor(values, dtype=dtype, device=device))
    return _contender(graph, lambda: graph()[1], device)
