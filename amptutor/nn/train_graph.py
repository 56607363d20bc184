"""The usual training graph, ready made."""

from collections.abc import Callable
from typing import Any

from amptutor.amp.policy import Policy
from amptutor.amp.scaler import Scaler
from amptutor.formats.dtypes import DType, float16
from amptutor.frontend import Tensor
from amptutor.frontend.conversion import pytorch_hint
from amptutor.layers.module import Module
from amptutor.nn.graph import Graph
from amptutor.optim.optimizer import Optimizer
from amptutor.optim.schedule import LRScheduler


class TrainGraph(Graph):
    """`graph(*inputs, target)` takes one step on `loss_fn(model(*inputs), target)`.

    `amp` is a half dtype, or None for float32.
    """

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[..., Tensor],
        optimizer: Optimizer,
        *,
        lr_sch: LRScheduler | None = None,
        scaler: Scaler | None = None,
        amp: DType | None = None,
        policy: Policy | str = "default",
    ) -> None:
        super().__init__()
        if not isinstance(model, Module):
            raise TypeError(
                f"model must be an amptutor nn.Module, but got {type(model)}.{pytorch_hint(model)}"
            )
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise TypeError(
                "loss_fn must be a function such as nn.functional.cross_entropy, or an instance "
                f"such as nn.CrossEntropyLoss(), but got {loss_fn!r}."
            )
        if isinstance(amp, bool):
            raise TypeError(f"amp must be amptutor.float16, amptutor.bfloat16 or None, not {amp}.")
        self.model = model
        self.loss_fn = loss_fn
        self.config.enable_amp(
            amp is not None, dtype=float16 if amp is None else amp, policy=policy
        )
        self.set_grad_scaler(scaler)
        self.add_optimizer(optimizer, lr_sch=lr_sch)

    def build(self, x: Any, y: Any, *more: Any) -> Tensor:
        *inputs, target = x, y, *more
        loss = self.loss_fn(self.model(*inputs), target)
        loss.backward()
        return loss
