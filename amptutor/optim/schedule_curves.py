"""A warm-up around an inner schedule, as curves. Every value comes from the real schedulers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from amptutor.formats.dtypes import HostArray, float64
from amptutor.frontend import creation
from amptutor.frontend.state import Parameter
from amptutor.optim import SGD, lr_scheduler
from amptutor.optim.schedule import LRScheduler
from amptutor.support.checks import check_choice, check_flag, check_integer, check_number

# For each inner scheduler, what it calls the setting `inner_steps`, if it has a length.
_LENGTH_ARGUMENTS = {
    "CosineDecayLR": "decay_steps",
    "CosineAnnealingLR": "T_max",
    "CosineAnnealingWarmRestarts": "T_0",
    "StepLR": "step_size",
    "MultiStepLR": "milestones",
    "ExponentialLR": None,
    "PolynomialLR": "decay_batch",
    "LinearLR": "total_iters",
    "ConstantLR": "total_iters",
}
_WITH_GAMMA = ("StepLR", "MultiStepLR", "ExponentialLR")
INNER_SCHEDULERS = ("none", *_LENGTH_ARGUMENTS)
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class ScheduleSettings:
    """The arguments of `WarmUpLR` and of its inner scheduler, and how much of them to show."""

    lr: float = 0.1
    warmup_factor: float = 0.1
    warmup_iters: int = 25
    warmup_method: str = "linear"
    warmup_prefix: bool = False
    inner: str = "CosineDecayLR"
    inner_steps: int = 75
    gamma: float = 0.5
    skips: int = 0  # Calls at the start that the scaler skips.
    steps: int = 100

    def __post_init__(self) -> None:
        checked = {
            "lr": check_number("lr", self.lr, above=0),
            "warmup_factor": check_number(
                "warmup_factor", self.warmup_factor, at_least=0, at_most=1
            ),
            "warmup_iters": check_integer("warmup_iters", self.warmup_iters, at_least=0),
            "inner_steps": check_integer("inner_steps", self.inner_steps, at_least=1),
            "gamma": check_number("gamma", self.gamma, above=0, at_most=1),
            "skips": check_integer("skips", self.skips, at_least=0),
            "steps": check_integer("steps", self.steps, at_least=1),
        }
        check_choice("warmup_method", self.warmup_method, ("constant", "linear"))
        check_flag("warmup_prefix", self.warmup_prefix)
        check_choice("inner", self.inner, INNER_SCHEDULERS)
        if self.steps > _MOST_STEPS:
            raise ValueError(
                f"steps must be at most {_MOST_STEPS:,}, but got {self.steps:,}. "
                "Divide all lengths by one number: the curves keep their shapes."
            )
        for name, value in checked.items():  # Plain numbers, so that `code` can be pasted.
            object.__setattr__(self, name, value)

    @property
    def length_argument(self) -> str | None:
        """The inner scheduler's name for `inner_steps`, or None if it has no use for it."""
        return _LENGTH_ARGUMENTS.get(self.inner)

    @property
    def inner_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if name := self.length_argument:
            length = self.inner_steps
            arguments[name] = (
                [length, length + (length + 1) // 2] if name == "milestones" else length
            )
        return arguments | ({"gamma": self.gamma} if self.inner in _WITH_GAMMA else {})

    @property
    def warmup_arguments(self) -> dict[str, Any]:
        names = ("warmup_factor", "warmup_iters", "warmup_method", "warmup_prefix")
        return {name: getattr(self, name) for name in names}

    @property
    def code(self) -> str:
        """Python that makes the combined `schedule`. It reads none of the user's variables."""

        def call(name: str, first: str, arguments: dict[str, Any]) -> str:
            given = [first, *(f"{key}={value!r}" for key, value in arguments.items())]
            text = ", ".join(given).replace("'", '"')
            text = f"\n        {text}\n    " if name == "WarmUpLR" else text
            return f"flow.optim.lr_scheduler.{name}({text})"

        example = f"flow.optim.SGD([flow.nn.Parameter(flow.zeros(1))], lr={self.lr!r})"
        lines = ["import amptutor as flow", "", "def make_schedule(optimizer):"]
        wrapped = "optimizer"
        if self.inner != "none":
            lines.append(f"    inner = {call(self.inner, 'optimizer', self.inner_arguments)}")
            wrapped = "inner"
        lines += [
            f"    return {call('WarmUpLR', wrapped, self.warmup_arguments)}",
            "",
            "# To train with it, pass your own optimizer in the place of this one.",
            f"schedule = make_schedule({example})",
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class ScheduleCurves:
    """Learning rates at the positions 0 to `settings.steps`."""

    settings: ScheduleSettings
    warmup: HostArray  # The warm-up around the bare optimizer.
    inner: HostArray  # The inner schedule with no warm-up.
    combined: HostArray
    after_skips: HostArray  # By call, in a graph whose first calls are skipped.
    handover: tuple[float, float]  # The last lr of the warm-up, and the first one after it.
    rate_past_skips: float  # What the first update gets if skipped calls advance the schedule.


def schedule_curves(settings: ScheduleSettings) -> ScheduleCurves:
    optimizer = SGD([Parameter(creation.zeros(1))], lr=settings.lr)
    inner: LRScheduler | None = None
    if settings.inner != "none":
        inner = getattr(lr_scheduler, settings.inner)(optimizer, **settings.inner_arguments)
    warmup = lr_scheduler.WarmUpLR(optimizer, **settings.warmup_arguments)
    combined = lr_scheduler.WarmUpLR(inner or optimizer, **settings.warmup_arguments)

    def lrs(scheduler: LRScheduler | None, positions: Any) -> HostArray:
        # A schedule is a closed form in tensor code, so it takes all positions at once.
        t = creation.tensor(np.asarray(positions, np.float64), dtype=float64)
        base = t.new_ones(t.shape) * settings.lr
        return (scheduler._lr(base, t) if scheduler else base).numpy()

    positions, length = np.arange(settings.steps + 1), settings.warmup_iters
    before, after, past_skips = lrs(combined, [max(length - 1, 0), length, settings.skips])
    return ScheduleCurves(
        settings,
        warmup=lrs(warmup, positions),
        inner=lrs(inner, positions),
        combined=lrs(combined, positions),
        after_skips=lrs(combined, np.maximum(positions - settings.skips, 0)),
        handover=(float(before), float(after)),
        rate_past_skips=float(past_skips),
    )
