"""Counting a classifier's right answers, and leaving the classifier as it was."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amptutor.data.batches import Batch
from amptutor.frontend import Tensor
from amptutor.frontend.creation import tensor
from amptutor.frontend.grad_mode import no_grad
from amptutor.nn import Graph, Module


def count_correct(model: Module | Graph, batches: Iterable[Batch]) -> int:
    """How many labels have the highest score, in evaluation mode."""
    with _evaluating(_modules_of(model)), no_grad():
        # Modules and graphs both move a NumPy array to their parameters' device.
        return sum(_correct(model(_as_the_model_takes(x, model)), y) for x, y in batches)


def _as_the_model_takes(x: NDArray[Any], model: Module | Graph) -> NDArray[Any] | Tensor:
    """A model that was converted as a whole, as by `.half()`, needs its inputs converted too."""
    parameters = [parameter for module in _modules_of(model) for parameter in module.parameters()]
    if x.dtype.kind != "f" or len({parameter.dtype for parameter in parameters}) != 1:
        return x
    return tensor(x, dtype=parameters[0].dtype, device=parameters[0].device)


def _modules_of(model: object) -> list[Module]:
    if isinstance(model, Module):
        return [model]
    if not isinstance(model, Graph):
        raise TypeError(f"accuracy takes an nn.Module or an nn.Graph, but got {type(model)}.")
    if model.training:
        raise ValueError(
            "This graph has an optimizer, so calling it would train on these examples. "
            "Pass its model, or a graph with no optimizer."
        )
    return [value for value in vars(model).values() if isinstance(value, Module)]


@contextmanager
def _evaluating(roots: list[Module]) -> Iterator[None]:
    # Each module's own mode, since a frozen batch norm may be evaluating inside a training model.
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _correct(output: object, labels: NDArray[Any]) -> int:
    if not isinstance(output, Tensor):
        raise TypeError(f"The model must return one tensor of scores, but returned {type(output)}.")
    scores = output.numpy().astype(np.float64)
    if scores.shape[:-1] != labels.shape:
        raise ValueError(
            f"For labels of shape {labels.shape}, the scores need that shape and a last axis of "
            f"classes, but the model returned {scores.shape}."
        )
    if labels.min() < 0 or labels.max() >= scores.shape[-1]:
        raise ValueError(
            f"The labels run from {labels.min()} to {labels.max()}, but the model scores only "
            f"classes 0 to {scores.shape[-1] - 1}. Give it one output for each class."
        )
    # argmax takes NaN for the largest, which would make a broken model right about class 0.
    return int(np.sum((scores.argmax(axis=-1) == labels) & ~np.isnan(scores).any(axis=-1)))
