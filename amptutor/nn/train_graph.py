"""The usual training graph, ready made."""

from collections.abc import Callable, Mapping
from typing import Any

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.amp.scaler import Scaler
from amptutor.formats.dtypes import DType, float16
from amptutor.frontend import Tensor
from amptutor.frontend.conversion import pytorch_hint
from amptutor.layers.module import Module
from amptutor.nn.graph import Graph
from amptutor.optim.optimizer import Optimizer
from amptutor.optim.schedule import LRScheduler
from amptutor.support.errors import GraphError


class TrainGraph(Graph):
    """`graph(*inputs, target)` takes one step on `loss_fn(model(*inputs), target)`.

    With no `loss_fn`, the model gets all the arguments and returns its own loss: alone, first in a
    tuple, or under the name `loss`. `amp` is a half dtype, or None for float32.
    """

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[..., Tensor] | None = None,
        optimizer: Optimizer | None = None,
        *,
        lr_sch: LRScheduler | None = None,
        scaler: Scaler | None = None,
        amp: DType | None = None,
        policy: Policy | str = "default",
        recipe: Recipe | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, Module):
            raise TypeError(
                f"model must be an amptutor nn.Module, but got {type(model)}.{pytorch_hint(model)}"
            )
        if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
            raise TypeError(
                "loss_fn must be a function such as nn.functional.cross_entropy, or an instance "
                f"such as nn.CrossEntropyLoss(), but got {loss_fn!r}. For a model that returns its "
                "own loss, write TrainGraph(model, optimizer=optimizer)."
            )
        if optimizer is None:
            raise TypeError("TrainGraph needs an optimizer, such as optim.SGD(model.parameters()).")
        if isinstance(amp, bool):
            raise TypeError(f"amp must be amptutor.float16, amptutor.bfloat16 or None, not {amp}.")
        self.model = model
        self.loss_fn: Any = loss_fn
        if loss_fn is None and type(self).build is TrainGraph.build:
            vars(self)["build"] = self._build_on_own_loss
        self.config.enable_amp(
            amp is not None, dtype=float16 if amp is None else amp, policy=policy
        )
        self.config.set_recipe(recipe)
        self.set_grad_scaler(scaler)
        self.add_optimizer(optimizer, lr_sch=lr_sch)

    def build(self, x: Any, y: Any, *more: Any) -> Tensor:
        *inputs, target = x, y, *more
        loss: Tensor = self.loss_fn(self.model(*inputs), target)
        loss.backward()
        return loss

    def _build_on_own_loss(self, *inputs: Any, **keyword_inputs: Any) -> Tensor:
        output = self.model(*inputs, **keyword_inputs)
        loss: object = output
        if isinstance(output, Mapping) or hasattr(output, "loss"):
            loss = output.get("loss") if isinstance(output, Mapping) else output.loss
        elif isinstance(output, tuple | list) and output:
            loss = output[0]
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = loss._type if isinstance(loss, Tensor) else type(output).__name__
            raise GraphError(
                "With no loss_fn the model must return its loss as a scalar: alone, first in a "
                f"tuple, or under the name 'loss'. It returned a {found}. Pass it the labels, or "
                "give a loss_fn."
            )
        loss.backward()
        return loss
