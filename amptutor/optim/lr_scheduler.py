"""The learning-rate schedules. In the formulas, b is the base learning rate and t the position."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from amptutor.frontend import Tensor
from amptutor.frontend.functions.elementwise import where
from amptutor.optim.optimizer import Optimizer
from amptutor.optim.schedule import LRScheduler
from amptutor.support.checks import check_choice, check_flag, check_integer, check_number

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineDecayLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "PolynomialLR",
    "SequentialLR",
    "StepLR",
    "WarmUpLR",
    "WarmupLR",
]


def _cosine(progress: Tensor) -> Tensor:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + (math.pi * progress).cos()) / 2


class WarmUpLR(LRScheduler):
    """Starts at b * warmup_factor and hands over to an inner schedule S after W = warmup_iters.

    "constant" holds that value until W; "linear" follows a line that meets the inner schedule at W.
    From W on the lr is S(t), or with `warmup_prefix` S(t - W). Around an optimizer, S is b.
    """

    def __init__(
        self,
        scheduler_or_optimizer: LRScheduler | Optimizer,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 5,
        warmup_method: str = "linear",
        warmup_prefix: bool = False,
    ) -> None:
        self.warmup_factor = check_number("warmup_factor", warmup_factor, at_least=0, at_most=1)
        self.warmup_iters = check_integer("warmup_iters", warmup_iters, at_least=0)
        self.warmup_method = check_choice("warmup_method", warmup_method, ("constant", "linear"))
        self.warmup_prefix = check_flag("warmup_prefix", warmup_prefix)
        given = scheduler_or_optimizer
        self.scheduler = given if isinstance(given, LRScheduler) else None
        super().__init__(given.optimizer if isinstance(given, LRScheduler) else given)

    def _inner(self) -> tuple[LRScheduler, ...]:
        return (self.scheduler,) if self.scheduler else ()

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        length = self.warmup_iters
        # While warming up, the inner schedule waits at the point where it will take over.
        inner_t = t.clamp(min=length) - (length if self.warmup_prefix else 0)
        inner = self.scheduler._lr(base, inner_t) if self.scheduler else base
        warming = start = base * self.warmup_factor
        if self.warmup_method == "linear":
            goal = base if self.warmup_prefix else inner
            warming = start + (goal - start) * (t / max(length, 1))
        return where(t < length, warming, inner)


WarmupLR = WarmUpLR


class StepLR(LRScheduler):
    """b * gamma^floor(t / step_size)."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size = check_integer("step_size", step_size, at_least=1)
        self.gamma = check_number("gamma", gamma, above=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        return base * self.gamma ** (t // self.step_size)


class MultiStepLR(LRScheduler):
    """b * gamma^(the number of milestones that t has reached)."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        if not isinstance(milestones, Iterable):
            raise TypeError(f"milestones must be a list of steps, but got {milestones!r}.")
        self.milestones = tuple(check_integer("Each milestone", m, at_least=0) for m in milestones)
        self.gamma = check_number("gamma", gamma, above=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        for milestone in self.milestones:
            base = where(t >= milestone, base * self.gamma, base)
        return base


class ExponentialLR(LRScheduler):
    """b * gamma^t."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = check_number("gamma", gamma, above=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        return base * self.gamma**t


class CosineAnnealingLR(LRScheduler):
    """eta_min + (b - eta_min) * (1 + cos(pi * t / T_max)) / 2. It rises again after T_max."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = check_integer("T_max", T_max, at_least=1)
        self.eta_min = check_number("eta_min", eta_min, at_least=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        return self.eta_min + (base - self.eta_min) * _cosine(t / self.T_max)


class CosineDecayLR(LRScheduler):
    """A half cosine from b down to alpha * b at `decay_steps`, where it stays."""

    def __init__(self, optimizer: Optimizer, decay_steps: int, alpha: float = 0.0) -> None:
        self.decay_steps = check_integer("decay_steps", decay_steps, at_least=1)
        self.alpha = check_number("alpha", alpha, at_least=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        progress = (t / self.decay_steps).clamp(max=1)
        return base * (self.alpha + (1 - self.alpha) * _cosine(progress))


class PolynomialLR(LRScheduler):
    """end + (b - end) * (1 - min(t, D) / D)^power, with D = decay_batch.

    With `cycle`, t counts as at least 1 and D grows to the next multiple that covers t.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        decay_batch: int,
        end_learning_rate: float = 1e-4,
        power: float = 1.0,
        cycle: bool = False,
    ) -> None:
        self.decay_batch = check_integer("decay_batch", decay_batch, at_least=1)
        self.end_learning_rate = check_number("end_learning_rate", end_learning_rate, at_least=0)
        self.power = check_number("power", power, at_least=0)
        self.cycle = check_flag("cycle", cycle)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        if self.cycle:
            t = t.clamp(min=1)
            progress = t / (((t - 1) // self.decay_batch + 1) * self.decay_batch)
        else:
            progress = (t / self.decay_batch).clamp(max=1)
        end = self.end_learning_rate
        return end + (base - end) * (1 - progress) ** self.power


class ConstantLR(LRScheduler):
    """b * factor until `total_iters`, then b."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor = check_number("factor", factor, at_least=0, at_most=1)
        self.total_iters = check_integer("total_iters", total_iters, at_least=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        return where(t < self.total_iters, base * self.factor, base)


class LinearLR(LRScheduler):
    """A line from b * start_factor to b * end_factor at `total_iters`, where it stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = check_number("start_factor", start_factor, at_least=0, at_most=1)
        self.end_factor = check_number("end_factor", end_factor, at_least=0, at_most=1)
        self.total_iters = check_integer("total_iters", total_iters, at_least=1)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        progress = (t / self.total_iters).clamp(max=1)
        return base * (self.start_factor + (self.end_factor - self.start_factor) * progress)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cycle k lasts T_0 * T_mult^k steps, and falls from b * decay_rate^k to eta_min.

    After `restart_limit` cycles, if that is not 0, the lr stays at eta_min.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        decay_rate: float = 1.0,
        restart_limit: int = 0,
    ) -> None:
        self.T_0 = check_integer("T_0", T_0, at_least=1)
        self.T_mult = check_integer("T_mult", T_mult, at_least=1)
        self.eta_min = check_number("eta_min", eta_min, at_least=0)
        self.decay_rate = check_number("decay_rate", decay_rate, at_least=0)
        self.restart_limit = check_integer("restart_limit", restart_limit, at_least=0)
        super().__init__(optimizer)

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        first, growth = self.T_0, self.T_mult
        if growth == 1:
            cycle, progress = t // first, (t % first) / first
        else:
            # Half a step keeps the logarithm's rounding away from the cycles' borders.
            cycle = (((t + 0.5) / first * (growth - 1) + 1).log() / math.log(growth)).floor()
            length = first * float(growth) ** cycle
            progress = (t - (length - first) / (growth - 1)) / length
        peak = base * self.decay_rate**cycle
        lr = self.eta_min + (peak - self.eta_min) * _cosine(progress)
        return where(cycle < self.restart_limit, lr, self.eta_min) if self.restart_limit else lr


class SequentialLR(LRScheduler):
    """Follows each scheduler in turn. At each milestone the next one starts from its own t = 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Iterable[int]
    ) -> None:
        if not isinstance(schedulers, Sequence) or not isinstance(milestones, Iterable):
            raise TypeError("SequentialLR takes a list of schedulers and a list of milestones.")
        self.schedulers = tuple(schedulers)
        self.milestones = tuple(check_integer("Each milestone", m, at_least=0) for m in milestones)
        if not all(isinstance(s, LRScheduler) and s.optimizer is optimizer for s in schedulers):
            raise ValueError("Each of the schedulers must be a scheduler of this optimizer.")
        if len(self.milestones) != len(schedulers) - 1 or sorted(self.milestones) != [
            *self.milestones
        ]:
            raise ValueError(
                "SequentialLR needs rising milestones, one fewer than its schedulers, but got "
                f"{list(self.milestones)} for {len(schedulers)}."
            )
        super().__init__(optimizer)

    def _inner(self) -> tuple[LRScheduler, ...]:
        return self.schedulers

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        lr, starts, ends = base, (0, *self.milestones), (*self.milestones, math.inf)
        for scheduler, start, end in zip(self.schedulers, starts, ends, strict=True):
            # All are computed, so each stays within its own turn: a function may fail beyond it.
            own_t = (t.clamp(max=end - 1) - start).clamp(min=0)
            lr = where(t >= start, scheduler._lr(base, own_t), lr)
        return lr


class LambdaLR(LRScheduler):
    """b * lr_lambda(t), with one Python function or one for each parameter group.

    A graph calls it before each step. On a GPU that waits for the step before, to learn t.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        functions = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda]
        if not all(map(callable, functions)):
            raise TypeError(f"lr_lambda must be a function of the step, but got {lr_lambda!r}.")
        if isinstance(optimizer, Optimizer):
            groups = len(optimizer.param_groups)
            if not isinstance(lr_lambda, Sequence):
                functions *= groups
            _check_one_for_each(len(functions), groups)
        self.lr_lambdas = functions
        super().__init__(optimizer)

    def _runs_python(self) -> bool:
        return True

    def _settings(self) -> dict[str, Any]:
        """No compiled step depends on the functions."""
        return {}

    def _lr(self, base: Tensor, t: Tensor) -> Tensor:
        groups, step = self.optimizer.param_groups, int(t.item())
        _check_one_for_each(len(self.lr_lambdas), len(groups))
        index = next(index for index, group in enumerate(groups) if group.base_lr is base)
        factor = float(self.lr_lambdas[index](step))
        return base * check_number(f"lr_lambda({step})", factor)


def _check_one_for_each(functions: int, groups: int) -> None:
    if functions != groups:
        raise ValueError(
            f"LambdaLR has {functions} functions for {groups} parameter groups. "
            "Keep one for each group in its lr_lambdas."
        )


_INSTEAD = {
    "ChainedScheduler": "Write the product of the factors as a LambdaLR.",
    "CyclicLR": "Write its factor as a LambdaLR.",
    "MultiplicativeLR": "Write the product of the factors as a LambdaLR.",
    "OneCycleLR": "Use SequentialLR with LinearLR and CosineAnnealingLR, or LambdaLR.",
    "ReduceLROnPlateau": 'Lower optimizer.param_groups[0]["lr"] between steps; a graph follows.',
}

if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

    def __getattr__(name):
        fix = _INSTEAD.get(name, f"The schedulers are: {', '.join(__all__)}.")
        raise AttributeError(f"amptutor.optim.lr_scheduler has no {name}. {fix}")
