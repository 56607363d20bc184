"""Loss scaling: multiply the loss so that small float16 gradients do not become 0.

The scale should be as large as it can be without overflow, and nobody knows that number ahead.
So `GradScaler` searches all the time: on an overflow it skips the step and backs off, and after
enough clean steps it grows. The rule is tensor code, which eager mode runs and a graph traces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from amptutor.amp.control import check_device_type
from amptutor.formats.dtypes import float32, float64, int64
from amptutor.frontend import Tensor, creation, state, tracing
from amptutor.frontend.backward import SCALE_LOSS
from amptutor.frontend.dispatch import apply
from amptutor.frontend.functions.elementwise import where
from amptutor.frontend.grad_mode import no_grad
from amptutor.frontend.state import saved_entry
from amptutor.frontend.writes import Writes
from amptutor.ir.op import Op, Trait
from amptutor.ir.program import STATE
from amptutor.optim.clipping import total_norm
from amptutor.optim.optimizer import Optimizer
from amptutor.support.checks import check_flag, check_integer, check_number
from amptutor.support.errors import CheckpointError
from amptutor.support.source import warn

STUCK_AFTER = 10
SCALE_NODE = "scaler/scale"
# Sets the scale that `build` computes with apart from the one that starts the backward pass.
_READ_SCALE = Op("get_scale", lambda x: x, traits=Trait.ALIAS)


class Rule(NamedTuple):
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float

    def next(self, scale: Tensor, clean_steps: Tensor, finite: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the count after a step whose gradients were `finite` or not."""
        wide = scale.to(float64)
        backed_off = (wide * self.backoff_factor).clamp(min=self.min_scale).to(float32)
        grown = (wide * self.growth_factor).to(float32)
        count = where(finite, clean_steps + 1, 0)
        is_due = count >= self.growth_interval
        kept_or_grown = where(is_due & grown.isfinite(), grown, scale)
        return where(finite, kept_or_grown, backed_off), where(is_due, 0, count)


class Scaling(NamedTuple):
    """A scaler's part in a step, as tensor code. With no rule, nothing is checked or skipped."""

    scale: Tensor
    clean_steps: Tensor
    rule: Rule | None

    def unscale(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        # Not a product with 1 / scale: above 2^126 that is subnormal, and a GPU flushes it to 0.
        return [gradient / self.scale.to(gradient.device) for gradient in gradients]

    def transition(self, finite: Tensor) -> Writes:
        if self.rule is None:
            return []
        scale, clean_steps = self.rule.next(self.scale, self.clean_steps, finite)
        return [(self.scale, scale), (self.clean_steps, clean_steps)]


def _check_scale(name: str, value: object) -> float:
    scale = check_number(name, value, above=0)
    if not float32.format.smallest_normal <= scale <= float32.format.largest:
        raise ValueError(f"{name} must fit a float32 (2**-126 to 2**127), but got {value}.")
    return scale


def _checked_rule(
    scale: object, growth: object, backoff: object, every: object, floor: object
) -> Rule:
    rule = Rule(
        check_number("growth_factor", growth, above=1),
        check_number("backoff_factor", backoff, above=0, below=1),
        check_integer("growth_interval", every, at_least=1),
        _check_scale("min_scale", floor),
    )
    if np.float32(_check_scale("init_scale", scale)) < np.float32(rule.min_scale):
        raise ValueError(
            f"init_scale ({scale}) must be at least min_scale ({floor}). Lower min_scale too."
        )
    return rule


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected one of amptutor.optim's optimizers, but got {type(optimizer)}.")


class Scaler:
    """What both scalers share: the scale, and PyTorch's calls for an eager loop."""

    def __init__(self, scale: float, rule: Rule | None, enabled: bool) -> None:
        self._scale = state.variable(float(scale), float32)
        self._clean_steps = state.variable(0, int64)
        self._rule = rule
        self._enabled = enabled
        self._unscaled: dict[Optimizer, bool] = {}  # whether each one's gradients were finite
        self._stepped: set[Optimizer] = set()
        self._overflows_at_floor = 0
        self._has_warned = False

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> Any:
        """The scale that the next step will use: a float, or inside `build` a scalar tensor."""
        if self._enabled and (trace := tracing.current.trace) is not None:
            trace.known.setdefault(self._scale, (SCALE_NODE, STATE))
            with trace.inside("scaler"):
                return apply(_READ_SCALE, x=self._scale)
        return float(self._scale.item()) if self._enabled else 1.0

    def _scaling(self) -> Scaling:
        return Scaling(self._scale, self._clean_steps, self._rule)

    def _observe(self, scale: float, skipped: bool) -> None:
        """Hears of each step on the host, to warn when backing off has run out."""
        if not (skipped and self._rule and scale <= np.float32(self._rule.min_scale)):
            self._overflows_at_floor = 0
            return
        self._overflows_at_floor += 1
        if self._overflows_at_floor >= STUCK_AFTER and not self._has_warned:
            self._has_warned = True
            warn(
                f"The gradients overflowed {STUCK_AFTER} times in a row at the lowest loss scale "
                f"({scale:g}), and no update is being applied. Loss scaling cannot fix this: an "
                "inf or NaN arises in the forward pass or comes with the data. "
                "flow.diagnose(graph, *batch) names the op and tests a fix, such as keeping it in "
                'float32 with Policy.preset("default").replace(keep_fp32=[...]), or bfloat16.'
            )

    def _refuse_in_graph(self, method: str) -> None:
        tracing.refuse_inside_build(
            f"scaler.{method} was called",
            "A graph schedules its scaler: pass it to set_grad_scaler, and call loss.backward().",
        )

    def scale(self, outputs: Any) -> Any:
        """The loss, or each of a sequence of losses, times the scale."""
        if isinstance(outputs, list | tuple):
            return type(outputs)(self.scale(output) for output in outputs)
        if not self._enabled:
            return outputs
        if tracing.current.trace is not None:
            return apply(SCALE_LOSS, x=outputs, other=self.get_scale())
        return outputs * self._scale.to(outputs.device)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale. Call it before you clip or look at them."""
        self._refuse_in_graph("unscale_")
        _check_optimizer(optimizer)
        if not self._enabled:
            return
        if optimizer in self._unscaled:
            raise RuntimeError(
                "This optimizer's gradients are already unscaled. Call unscale_ at most once "
                "before step, and update after it."
            )
        parameters = optimizer._parameters()
        graded = [(p, p.grad) for p in parameters if p.grad is not None]
        if not graded:
            raise RuntimeError("There are no gradients. Call scaler.scale(loss).backward() first.")
        trained = [(number, p) for number, p in enumerate(parameters) if p.grad is not None]
        if half := [f"parameter {number} ({p._type})" for number, p in trained if p.dtype.is_half]:
            raise ValueError(half_parameters_message(half))
        with no_grad(), tracing.outside_regions():
            unscaled = self._scaling().unscale([gradient for _, gradient in graded])
            finite = self._rule is None or bool(total_norm(unscaled).isfinite())
        for (parameter, _), gradient in zip(graded, unscaled, strict=True):
            parameter.grad = gradient
        self._unscaled[optimizer] = finite

    def step(self, optimizer: Optimizer) -> None:
        """Unscales if that is still to do, and steps the optimizer unless a gradient overflowed."""
        self._refuse_in_graph("step")
        _check_optimizer(optimizer)
        if not self._enabled:
            optimizer.step()
            return
        if optimizer in self._stepped:
            raise RuntimeError("This optimizer has already stepped. Call scaler.update() next.")
        if optimizer not in self._unscaled:
            self.unscale_(optimizer)
        if self._unscaled[optimizer]:
            optimizer.step()
        self._stepped.add(optimizer)

    def update(self, new_scale: float | None = None) -> None:
        """Ends the step: backs off or grows, or takes `new_scale`."""
        self._refuse_in_graph("update")
        if not self._enabled:
            return
        finite, scale = all(self._unscaled.values()), self.get_scale()
        if new_scale is not None:
            floor = self._rule.min_scale if self._rule else None
            check_number("new_scale", new_scale, at_least=floor)
            state.write([(self._scale, creation.tensor(_check_scale("new_scale", new_scale)))])
        elif not self._unscaled:
            raise RuntimeError("There is no step to learn from. Call scaler.step(optimizer) first.")
        else:
            with tracing.outside_regions():
                state.write(self._scaling().transition(creation.tensor(finite)))
        self._unscaled.clear()
        self._stepped.clear()
        self._observe(scale, skipped=not finite)

    def state_dict(self) -> dict[str, Any]:
        """The scale, the count of clean steps and the settings, as plain numbers."""
        counted = {"clean_steps": self._clean_steps.item()} if self._rule else {}
        return {
            "scale": self._scale.item(),
            **counted,
            **(self._rule._asdict() if self._rule else {}),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads everything, or raises `CheckpointError` and changes nothing."""
        state.restore(self._loading(state_dict))

    def _loading(self, saved: Mapping[str, Any]) -> state.Restoration:
        name = type(self).__name__
        scale = saved_entry(saved, "scale", name)
        settings = [saved_entry(saved, key, name) for key in Rule._fields if self._rule]
        try:
            scale = _check_scale("scale", scale)
            rule = self._rule and _checked_rule(scale, *settings)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"The scaler's saved state is not valid. {error}") from None
        if not rule and "clean_steps" in saved:
            raise CheckpointError("This state is a GradScaler's. Load it into a GradScaler.")

        def finish() -> None:
            self._rule, self._overflows_at_floor = rule, 0

        writes = [(self._scale, creation.tensor(scale))]
        if rule:
            writes.append((self._clean_steps, state.saved_count(saved, "clean_steps", name)))
        return state.Restoration(writes, [finish])


def half_parameters_message(names: Sequence[str]) -> str:
    return (
        f"A loss scaler needs float32 master weights, but these trainable parameters are half: "
        f"{', '.join(names)}. Their unscaled gradients would underflow again. "
        "Keep the model in float32 (model.float()), and let AMP make the half copies."
    )


def _setting(name: str) -> Callable[[Any], Any]:
    return lambda scaler: getattr(scaler._rule, name)


def _taking_pytorchs_positions(init: Callable[..., None]) -> Callable[..., None]:
    """PyTorch has both `GradScaler("cuda", 8.0)` and `GradScaler(8.0)`, and `enabled` last."""

    @functools.wraps(init)
    def either(self: Scaler, *args: Any, **kwargs: Any) -> None:
        named = {}
        if args and (isinstance(args[0], str) or type(args[0]).__name__ == "device"):
            named["device"], args = args[0], args[1:]
        if len(args) == 5:
            named["enabled"], args = args[4], args[:4]
        init(self, *args, **named, **kwargs)

    return either


class GradScaler(Scaler):
    """Dynamic loss scaling.

    After an overflow, scale = max(scale * backoff_factor, min_scale) and the update is skipped.
    After `growth_interval` clean steps in a row, scale *= growth_factor if that is finite.
    A graph schedules all this; eager code calls `scale`, `step` and `update`.
    As in PyTorch, a `device` may come first. It changes nothing: the scale follows the model.
    """

    @_taking_pytorchs_positions
    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        min_scale: float = 1.0,
        enabled: bool = True,
        device: object = "cuda",
    ) -> None:
        check_device_type("device", device)
        rule = _checked_rule(init_scale, growth_factor, backoff_factor, growth_interval, min_scale)
        super().__init__(init_scale, rule, check_flag("enabled", enabled))

    growth_factor = property(_setting("growth_factor"))
    backoff_factor = property(_setting("backoff_factor"))
    growth_interval = property(_setting("growth_interval"))
    min_scale = property(_setting("min_scale"))

    def get_growth_factor(self) -> float:
        return float(self.growth_factor)

    def get_backoff_factor(self) -> float:
        return float(self.backoff_factor)

    def get_growth_interval(self) -> int:
        return int(self.growth_interval)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in Rule._fields)
        return f"GradScaler(scale={self.get_scale()}, {settings}, enabled={self._enabled})"


class StaticGradScaler(Scaler):
    """A fixed loss scale. It never checks or skips, so an overflow reaches the weights."""

    def __init__(self, scale_factor: float) -> None:
        super().__init__(_check_scale("scale_factor", scale_factor), rule=None, enabled=True)

    def __repr__(self) -> str:
        return f"StaticGradScaler(scale_factor={self.get_scale()})"
