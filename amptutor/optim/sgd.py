"""Stochastic gradient descent."""

from amptutor.frontend import Tensor
from amptutor.frontend.functions.elementwise import where
from amptutor.optim.optimizer import Optimizer, Parameters
from amptutor.optim.update_rule import Settings


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    With g = gradient + weight_decay * w:

    velocity = momentum * velocity + (1 - dampening) * g     (g itself on the first step)
    w -= lr * velocity, or with `nesterov`, lr * (g + momentum * velocity)
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        weight_rounding: str = "nearest",
    ) -> None:
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, **settings}, weight_rounding
        )

    def _slots(self, settings: Settings) -> tuple[str, ...]:
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
        if not settings["momentum"]:
            return ()
        return ("momentum_buffer", "step") if settings["dampening"] else ("momentum_buffer",)

    @classmethod
    def _rule(
        cls,
        weight: Tensor,
        gradient: Tensor,
        lr: Tensor,
        slots: dict[str, Tensor],
        settings: Settings,
    ) -> Tensor:
        # Also for a decay of 0, as in OneFlow: an infinite weight turns NaN on its next step.
        gradient = gradient + settings["weight_decay"] * weight
        if momentum := settings["momentum"]:
            push = gradient
            if settings["dampening"]:
                push = where(slots["step"] == 0, gradient, (1 - settings["dampening"]) * gradient)
                slots["step"] = slots["step"] + 1
            velocity = slots["momentum_buffer"] = momentum * slots["momentum_buffer"] + push
            gradient = gradient + momentum * velocity if settings["nesterov"] else velocity
        stepped: Tensor = weight - lr * gradient
        return stepped
