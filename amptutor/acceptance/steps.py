"""Whole training steps on the GPU against the CPU's: each model that we ship, and each recipe."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import amptutor as flow
from amptutor import models
from amptutor.amp.recipes.presets import PRESETS
from amptutor.doctor import Check
from amptutor.formats.dtypes import DType, HostArray, Shape, bfloat16, float16, float32

_CLASSES = 10
_LEAST_TOLERANCE = 0.02  # Another order of summing may turn a single relu on or off.


class Example(NamedTuple):
    make_model: Callable[[], flow.nn.Module]
    shape: Shape
    dtypes: tuple[DType, ...] = (float16, bfloat16)


def _resnet(kind: Callable[..., flow.nn.Module], last_norm: str) -> flow.nn.Module:
    model = kind(num_classes=_CLASSES)
    # At the usual scale of 1, two correct float16 runs differ by more than half of the gradient.
    for name, parameter in model.named_parameters():
        if name.endswith(f".{last_norm}.weight"):
            flow.nn.init.constant_(parameter, 0.1)
    return model


_DIGITS, _PHOTOS = (16, 1, 8, 8), (4, 3, 40, 40)
EXAMPLES = {
    "MLP": Example(partial(models.MLP, [64, 64, _CLASSES]), (32, 64), (float16, bfloat16, float32)),
    "SmallCNN": Example(models.SmallCNN, _DIGITS, (float16, bfloat16, float32)),
    "MaxoutNet": Example(models.MaxoutNet, _DIGITS),
    "SmallTransformer": Example(models.SmallTransformer, _DIGITS),
    # Long enough for the attention that keeps its scores out of memory.
    "CausalTransformer": Example(
        partial(models.CausalTransformer, _CLASSES, max_length=72), (2, 72)
    ),
    "ResNet18": Example(partial(_resnet, models.ResNet18, "bn2"), _PHOTOS),
    "ResNet50": Example(partial(_resnet, models.ResNet50, "bn3"), _PHOTOS, (float16,)),
}


def checks(device: str) -> Iterator[Check]:
    for name, example in EXAMPLES.items():
        for dtype in example.dtypes:
            yield f"{name}, {dtype}", partial(step_difference, name, dtype, device)
    for recipe in PRESETS:
        yield f"recipe {recipe}", partial(recipe_difference, recipe, device)


def _loss(logits: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
    return flow.nn.functional.cross_entropy(logits.reshape(-1, _CLASSES), labels)


def _train(example: Example, device: str, steps: int, **settings: Any) -> tuple[float, HostArray]:
    """The last loss, and how far the weights have moved."""
    flow.manual_seed(0)
    generator, model = np.random.default_rng(0), example.make_model().to(device)
    x: HostArray = generator.standard_normal(example.shape, np.float32)
    labels = generator.integers(_CLASSES, size=len(x))
    if isinstance(model, models.CausalTransformer):
        x, labels = (generator.integers(_CLASSES, size=size) for size in (x.shape, x.size))

    def weights() -> HostArray:
        return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])

    before = weights()
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    graph = flow.nn.TrainGraph(model, _loss, optimizer, **settings)
    losses = [graph(x, labels).item() for _ in range(steps)]
    return losses[-1], weights() - before


def _step(name: str, dtype: DType, device: str) -> tuple[float, HostArray]:
    scaler = flow.amp.GradScaler(init_scale=64.0) if dtype is float16 else None
    return _train(EXAMPLES[name], device, 1, amp=dtype if dtype.is_half else None, scaler=scaler)


def _distance(found: HostArray, expected: HostArray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _difference(
    found: tuple[float, HostArray], expected: tuple[float, HostArray], loss: float, update: float
) -> str | None:
    """`loss` and `update` are relative tolerances. NaN is within neither."""
    if not abs(found[0] - expected[0]) <= loss * expected[0]:
        return f"the loss is {found[0]}, but NumPy gives {expected[0]}"
    if not (distance := _distance(found[1], expected[1])) <= update:
        return f"the update differs from NumPy's by {distance:.1%}; rounding explains {update:.1%}"
    return None


def step_difference(name: str, dtype: DType, device: str) -> str | None:
    """Two correct runs may lie twice as far apart as either lies from the float32 reference."""
    expected = _step(name, dtype, "cpu")
    noise = _distance(expected[1], _step(name, float32, "cpu")[1]) if dtype.is_half else 0
    loss_tolerance = max(2 * dtype.format.epsilon, 1e-4)
    found = _step(name, dtype, device)
    return _difference(found, expected, loss_tolerance, max(2 * noise, _LEAST_TOLERANCE))


def recipe_difference(recipe: str, device: str) -> str | None:
    values = np.random.default_rng(0).standard_normal((40, 72), np.float32)
    quantized = [flow.amp.quantize(flow.tensor(values, device=d), recipe) for d in (device, "cpu")]
    if wrong := np.count_nonzero(quantized[0].numpy() != quantized[1].numpy()):
        return f"{wrong} of {values.size} quantized values differ from NumPy's"
    # With a second layer, a sum's last bit could become a whole step of a 4-bit format.
    layer = Example(partial(flow.nn.Linear, 72, _CLASSES), values.shape)
    found, expected = (_train(layer, each, 3, recipe=recipe) for each in (device, "cpu"))
    return _difference(found, expected, loss=2e-3, update=5e-3)
