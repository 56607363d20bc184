"""RMSprop."""

from amptutor.frontend import Tensor
from amptutor.optim.optimizer import Optimizer, Parameters
from amptutor.optim.update_rule import Settings


class RMSprop(Optimizer):
    """Steps by the gradient over the root of its running mean square.

    With g = gradient + weight_decay * w:

    v = alpha * v + (1 - alpha) * g^2      (`centered` subtracts the squared running mean of g)
    velocity = momentum * velocity + g / (sqrt(v) + eps)
    w -= lr * velocity
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        weight_rounding: str = "nearest",
    ) -> None:
        settings = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, **settings}, weight_rounding
        )

    def _slots(self, settings: Settings) -> tuple[str, ...]:
        optional = {"grad_avg": settings["centered"], "momentum_buffer": settings["momentum"]}
        return ("square_avg", *(slot for slot, is_used in optional.items() if is_used))

    @classmethod
    def _rule(
        cls,
        weight: Tensor,
        gradient: Tensor,
        lr: Tensor,
        slots: dict[str, Tensor],
        settings: Settings,
    ) -> Tensor:
        alpha = settings["alpha"]
        if settings["weight_decay"]:
            gradient = gradient + settings["weight_decay"] * weight
        power = slots["square_avg"] = (
            alpha * slots["square_avg"] + (1 - alpha) * gradient * gradient
        )
        if settings["centered"]:
            mean = slots["grad_avg"] = alpha * slots["grad_avg"] + (1 - alpha) * gradient
            power = power - mean * mean
        direction = gradient / (power.sqrt() + settings["eps"])
        if momentum := settings["momentum"]:
            direction = slots["momentum_buffer"] = momentum * slots["momentum_buffer"] + direction
        stepped: Tensor = weight - lr * direction
        return stepped
