"""The exercises on eager AMP, tracing and grad modes."""

import contextlib
from collections.abc import Callable

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import Mistake, exercise, require
from amptutor.lessons.graphs import Forward


@exercise
def check_clipping(clipped_step: Callable[..., object]) -> str:
    """An eager step that unscales before it clips."""

    def update_for(gradient: list[float]) -> tuple[float, flow.amp.GradScaler]:
        weight = flow.nn.Parameter(flow.zeros(2))
        scaler = flow.amp.GradScaler(init_scale=1024, growth_interval=1)
        loss = (weight * flow.tensor(gradient)).sum()
        clipped_step(loss, [weight], flow.optim.SGD([weight], lr=1.0), scaler)
        return float(np.linalg.norm(weight.numpy())), scaler

    norm, scaler = update_for([3.0, 4.0])
    found = f"A gradient of norm 5 gave an update of norm {norm:.3g}, where 1 is right."
    require(norm > 0, "The weights did not move. Keep `scaler.step(optimizer)`.")
    require(
        norm > 0.01,
        f"{found} It was clipped while it still carried the scale of 1024, and divided by the "
        "scale afterwards. The scaler has a method that divides first.",
    )
    require(np.isclose(norm, 1, rtol=1e-3), f"{found} Clip to 1 before the step.")
    require(scaler.get_scale() == 2048, "The scale did not move on. Keep `scaler.update()`.")
    require(
        np.isclose(update_for([0.3, 0.4])[0], 0.5, rtol=1e-3),
        "A gradient of norm 0.5 was changed, although it is under the limit.",
    )
    return "Unscale, clip, step, update."


@exercise
def check_branch(tame: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """A choice by value that one trace can make both ways."""
    graph = Forward(tame)
    for values, expected in [([2.0, 4.0], [2.0, 4.0]), ([2.0, 40.0], [1.0, 20.0])]:
        try:
            result = graph(flow.tensor(values)).numpy().tolist()
        except flow.GraphError as error:
            raise Mistake(f"The graph refuses it. {error}") from error
        require(
            result == expected,
            f"For {values} it returns {result}, and should return {expected}. One condition, on "
            "the largest value, decides for the whole tensor.",
        )
    return "One trace serves both cases."


@exercise
def check_evaluate(evaluate: Callable[..., object]) -> str:
    """A call without gradients that restores the mode in every case."""
    modes = []

    def model(x: flow.Tensor) -> flow.Tensor:
        modes.append(flow.is_grad_enabled())
        return x

    def failing_model(x: flow.Tensor) -> flow.Tensor:
        raise ArithmeticError

    def mode_after(start: bool, function: Callable[[flow.Tensor], flow.Tensor]) -> bool:
        # The block also keeps a leak from reaching the rest of the notebook.
        with flow.set_grad_enabled(start):
            with contextlib.suppress(ArithmeticError):
                evaluate(function, flow.ones(1))
            return flow.is_grad_enabled()

    require(mode_after(True, model), "Gradients are still off after `evaluate` returns.")
    require(modes == [False], "The model must run once, with gradients off.")
    require(
        not mode_after(False, model),
        "Called with gradients off, `evaluate` turns them on. Restore the earlier mode.",
    )
    require(mode_after(True, failing_model), "When the model raises, gradients stay off.")
    return "The mode comes back on every path."
