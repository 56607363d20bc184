"""The exercises on eager AMP, tracing and grad modes."""

import math
from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.formats.dtypes import HostArray
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    require,
    returned_tensor,
)
from amptutor.lessons.graphs import Forward


@exercise
def check_clipping(clipped_step: Callable[..., object]) -> str:
    """An eager step that unscales before it clips."""

    def step(gradient: list[float], scale: float = 1024) -> tuple[HostArray, float]:
        """The update with `lr=1`, and the next scale. Each element is a parameter of its own."""
        weights = [flow.nn.Parameter(flow.zeros(1)) for _ in gradient]
        scaler = flow.amp.GradScaler(init_scale=scale, growth_interval=1)
        loss = (flow.cat(weights) * flow.tensor(gradient)).sum()
        given(clipped_step(loss, weights, flow.optim.SGD(weights, lr=1.0), scaler))
        return -np.array([weight.item() for weight in weights]), scaler.get_scale()

    (large, next_scale), (small, _) = step([3.0, 4.0]), step([0.3, 0.4])
    norm = float(np.linalg.norm(large))
    found = f"A gradient of norm 5 gave an update of norm {norm:.3g}, where 1 is right."
    require(norm != 0, "The weights did not move. Keep `scaler.step(optimizer)`.")
    require(
        not np.allclose([large, small], np.array([0.6, 0.8]) / 1024, rtol=1e-3),
        f"{found} It was clipped while it still carried the scale of 1024, and divided by the "
        "scale afterwards. The scaler has a method that divides first.",
    )
    require(
        not np.allclose(small, np.array([0.3, 0.4]) / 1024, rtol=1e-3),
        f"{found} It was divided by the scale once more than it was multiplied by it. "
        "`scaler.scale` multiplies, and `scaler.step` divides unless `scaler.unscale_` has.",
    )
    require(
        np.allclose(large, [0.6, 0.8], rtol=1e-3),
        f"{found} Clip all the gradients together to a norm of 1, before the step.",
    )
    require(
        np.allclose(small, [0.3, 0.4], rtol=1e-3),
        "A gradient of norm 0.5 was changed, although it is under the limit.",
    )
    require(next_scale == 2048, "The scale did not grow when it was due. Keep `scaler.update()`.")
    require(
        np.allclose(step([3.0, 4.0], scale=64)[0], [0.6, 0.8], rtol=1e-3),
        "It is right at a scale of 1024, but not at 64. The scale changes as training goes on.",
    )
    update, next_scale = step([math.inf, 4.0])
    require(
        not update.any(),
        "A gradient overflowed, and the weights changed all the same. `optimizer.step()` does not "
        "look for an inf, and `scaler.step(optimizer)` does.",
    )
    require(next_scale == 512, "After an overflow the scale did not back off.")
    require(
        not step([math.nan, 4.0])[0].any(),
        "An inf is skipped, but a NaN reaches the weights. An overflow often ends as inf − inf, "
        "so `scaler.step(optimizer)` looks for both.",
    )
    return "It clips the true gradients, and still skips an overflow."


_TO_TAME: list[object] = [
    [2, 4, 1],
    [2, 40, 1],
    [1, 1, 12],  # The mean is small.
    [6, 7, 8],  # The sum and the norm are large.
    [-40, 2, 4],
    [10, 10, 10],
    [10.25, -30, 0],
    [[1, 2], [3, 40]],
]


@exercise
def check_branch(tame: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """A choice by value that one trace can make both ways."""
    graph = Forward(tame)
    for values in _TO_TAME:
        x = np.array(values, dtype=np.float32)
        try:
            result = returned_tensor(graph(x), "tame").tolist()
        except flow.GraphError as error:
            raise Mistake(f"The graph refuses it. {error}") from error
        expected = (x / 2 if x.max() > 10 else x).tolist()
        require(
            result == expected,
            f"For {values} it returns {result}, and should return {expected}. The largest value, "
            f"{x.max():g}, is {'' if x.max() > 10 else 'not '}above 10, and that decides for the "
            "whole tensor.",
        )
    return "One trace serves both cases."


class _Doubler(flow.nn.Module):
    """Notes the grad mode of each call."""

    def __init__(self, *, fails: bool) -> None:
        super().__init__()
        self.fails = fails
        self.modes: list[bool] = []

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        self.modes.append(flow.is_grad_enabled())
        if self.fails:
            raise FloatingPointError
        return x * 2


@exercise
def check_evaluate(evaluate: Callable[..., object]) -> str:
    """A call without gradients that returns its result, and restores the mode in every case."""
    for start in (True, False):
        model = _Doubler(fails=False)
        with flow.set_grad_enabled(start):
            result = given(evaluate(model, flow.tensor([3.0])))
            end = flow.is_grad_enabled()
        require(len(model.modes) == 1, f"The model runs {len(model.modes)} times, and not once.")
        require(
            not model.modes[0],
            "The model runs with gradients on, so its ops are recorded. Only a grad mode stops "
            "that: `eval()` and `detach()` do not.",
        )
        require(end or not start, "Gradients are still off after `evaluate` returns.")
        require(
            end == start,
            "Called with gradients off, `evaluate` turns them on. Restore the earlier mode.",
        )
        output = returned_tensor(result, "evaluate").tolist()
        require(output == [6], f"The model's output is [6.0], but `evaluate` returns {output}.")

    for start in (True, False):
        with flow.set_grad_enabled(start):
            try:
                evaluate(_Doubler(fails=True), flow.tensor([3.0]))
            except FloatingPointError:
                mode = "stay off" if start else "are turned on"
                require(
                    flow.is_grad_enabled() == start, f"When the model raises, gradients {mode}."
                )
            else:
                raise Mistake("When the model raises, `evaluate` hides the error. Let it through.")
    return "It returns the model's output, and the mode comes back on every path."
