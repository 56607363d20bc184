"""Adam and AdamW."""

from amptutor.formats.dtypes import float64
from amptutor.frontend import Tensor
from amptutor.optim.optimizer import Optimizer, Parameters
from amptutor.optim.update_rule import Settings


class Adam(Optimizer):
    """Steps by the running mean of the gradient over the root of its running mean square.

    With g = gradient + weight_decay * w, at step t:

    m = beta1 * m + (1 - beta1) * g,   v = beta2 * v + (1 - beta2) * g^2
    w -= lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    m and v are float32 whatever the weights are: in float16, g^2 and eps would both be 0.
    """

    _decouples_decay = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        weight_rounding: str = "nearest",
    ) -> None:
        settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, **settings}, weight_rounding
        )

    def _slots(self, settings: Settings) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings["amsgrad"])

    @classmethod
    def _rule(
        cls,
        weight: Tensor,
        gradient: Tensor,
        lr: Tensor,
        slots: dict[str, Tensor],
        settings: Settings,
    ) -> Tensor:
        (beta1, beta2), decay = settings["betas"], settings["weight_decay"]
        if decay and cls._decouples_decay:
            weight = weight * (1 - lr * decay)
        elif decay:
            gradient = gradient + decay * weight
        slots["step"] = slots["step"] + 1
        mean = slots["exp_avg"] = beta1 * slots["exp_avg"] + (1 - beta1) * gradient
        power = slots["exp_avg_sq"] = (
            beta2 * slots["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        )
        if settings["amsgrad"]:
            power = slots["max_exp_avg_sq"] = slots["max_exp_avg_sq"].maximum(power)
        step = slots["step"].to(float64)
        step_size = (lr / (1 - beta1**step)).to(weight.dtype)
        correction = (1 - beta2**step).sqrt().to(weight.dtype)
        direction: Tensor = mean / (power.sqrt() / correction + settings["eps"])
        stepped: Tensor = weight - step_size * direction
        return stepped


class AdamW(Adam):
    """Adam with decoupled weight decay: w *= 1 - lr * weight_decay, outside of m and v."""

    _decouples_decay = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        weight_rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, weight_rounding=weight_rounding
        )
