"""The exercises on warm-up."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, given, require
from amptutor.optim.lr_scheduler import LRScheduler, WarmUpLR


def _optimizer(lr: float) -> tuple[flow.Tensor, flow.optim.SGD]:
    weight = flow.nn.Parameter(flow.zeros(1))
    return weight, flow.optim.SGD([weight], lr=lr)


def _lrs(schedule: LRScheduler, count: int) -> list[float]:
    rates = []
    for _ in range(count):
        rates.append(schedule.get_last_lr()[0])
        schedule.step()
    return rates


@exercise
def check_rates(rates: Sequence[float]) -> str:
    """The rates of a graph's first four updates, when its second and third calls are skipped."""
    by_position = _lrs(WarmUpLR(_optimizer(lr=0.8)[1], warmup_factor=0.25, warmup_iters=3), 6)
    require(len(rates) == 4, f"Six calls less two skips are four updates; you gave {len(rates)}.")
    require(math.isclose(rates[0], by_position[0]), "The first rate is `lr` × `warmup_factor`.")
    require(
        not np.allclose(rates, np.delete(by_position, [1, 2])),
        "Those are the rates if skipped calls advance the schedule. What does a graph's count?",
    )
    require(
        np.allclose(rates, by_position[:4]),
        "The line reaches the full rate after `warmup_iters` updates, in equal steps.",
    )
    return "Skips delay the warm-up, and take nothing from it."


@exercise
def check_schedule(make_schedule: Callable[[flow.optim.SGD], LRScheduler]) -> str:
    """Ten linear steps from a tenth up to the full rate, then a cosine that ends at step 100."""
    schedule = given(make_schedule(_optimizer(lr=1)[1]))
    require(isinstance(schedule, LRScheduler), "`make_schedule` should return a scheduler.")
    rates = np.array(_lrs(schedule, 111))
    peak = int(rates.argmax())
    require(peak > 0, "The rate starts at its peak. Return the `WarmUpLR`, not the inner schedule.")
    require(math.isclose(rates[0], 0.1), f"It starts at {rates[0]:.3g} of the rate, not at 0.1.")
    require(peak == 10, f"The peak is at step {peak}, not at step 10: see `warmup_iters`.")
    require(
        math.isclose(rates[peak], 1),
        f"It peaks at {rates[peak]:.3g} of the rate, as the cosine has been falling since step 0. "
        "Make the cosine wait.",
    )
    require(np.allclose(rates[:11], np.linspace(0.1, 1, 11)), "It jumps: see `warmup_method`.")
    require(
        rates[100] < 1e-9,
        f"At step 100 the rate is still {rates[100]:.3g}. The cosine now starts 10 steps late.",
    )
    cosine = (1 + np.cos(np.pi * np.minimum(np.arange(101) / 90, 1))) / 2
    require(
        np.allclose(rates[10:], cosine),
        "From step 10 it should follow half a cosine, reach 0 at step 100, and stay there.",
    )
    return "Up to the full rate, and down to zero right on time."


@exercise
def check_eager_step(finish_step: Callable[..., object]) -> str:
    """An eager step whose schedule advances just when the update is applied."""
    weight, optimizer = _optimizer(lr=1)
    schedule = WarmUpLR(optimizer, warmup_factor=0.25, warmup_iters=10)
    scaler = flow.amp.GradScaler(init_scale=1024, growth_interval=2)
    steps = [
        (1.0, "A clean step did not advance the schedule by one."),
        (math.inf, "The update was skipped, and the schedule moved on all the same."),
        (1.0, "A clean step after a skip did not advance the schedule by one."),
        (1.0, "This step was clean, and the scale grew. A scale that changes is not yet a skip."),
    ]
    for gradient, mistake in steps:
        position, rate, before = schedule.last_step, schedule.get_last_lr()[0], weight.item()
        scale, is_clean = scaler.get_scale(), math.isfinite(gradient)
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        given(finish_step(optimizer, scaler, schedule))
        require(
            math.isclose(before - weight.item(), rate if is_clean else 0, abs_tol=1e-6),
            "The update is wrong. Call `scaler.step(optimizer)` once, before the schedule moves.",
        )
        require(is_clean or scaler.get_scale() < scale, "The scale did not back off.")
        require(schedule.last_step == position + is_clean, mistake)
    return "The schedule now counts updates, as a graph's does."
