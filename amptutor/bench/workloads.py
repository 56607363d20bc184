"""What is timed: a model and the shape of its batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from amptutor import distributed, models, nn
from amptutor.formats.dtypes import HostArray
from amptutor.frontend.creation import manual_seed

# Both sides use SGD with momentum. The lr is low, so that no run drifts into overflow.
RATE, MOMENTUM, LOSS_SCALE = 1e-3, 0.9, 1024.0
MAXOUT_SHAPE = (32, 12, 128, 128)


class Workload(NamedTuple):
    title: str
    make_model: Callable[[], nn.Module]
    shape: tuple[int, ...]  # on each rank
    ranks: int = 1

    def set_up(self) -> tuple[nn.Module, HostArray, HostArray]:
        """The same weights, inputs and labels for every contender. Each rank has its own batch."""
        manual_seed(0)
        generator = np.random.default_rng(distributed.rank())
        x = generator.standard_normal(self.shape, np.float32)
        return self.make_model(), x, generator.integers(10, size=len(x))


_TRANSFORMER = partial(models.SmallTransformer, image_size=28, width=64)

WORKLOADS = {
    "mlp": Workload("MLP 64-64-64-10", partial(models.MLP, [64, 64, 64, 10]), (32, 64)),
    "wide-mlp": Workload(
        "MLP 784-256-256-10", partial(models.MLP, [784, 256, 256, 10]), (128, 784)
    ),
    "cnn": Workload("small CNN, 28x28", models.SmallCNN, (64, 1, 28, 28)),
    "parallel-cnn": Workload("small CNN on 2 CPU ranks", models.SmallCNN, (64, 1, 28, 28), ranks=2),
    "transformer": Workload("small transformer, 28 tokens of 64", _TRANSFORMER, (32, 1, 28, 28)),
    **{
        f"resnet50-{batch}": Workload("ResNet-50, 224x224", models.ResNet50, (batch, 3, 224, 224))
        for batch in (1, 2, 4, 8, 16)
    },
}
