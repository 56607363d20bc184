"""What is timed: a model and the shape of its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
    vocabulary: int = 0  # of a model that takes tokens, and has a label for each
    needs_gpu: bool = False  # and so much of its memory that contenders run one after another

    def set_up(self) -> tuple[nn.Module, HostArray, HostArray]:
        """The same weights, inputs and labels for every contender. Each rank has its own batch."""
        manual_seed(0)
        generator = np.random.default_rng(distributed.rank())
        if self.vocabulary:
            tokens, labels = generator.integers(self.vocabulary, size=(2, *self.shape))
            return self.make_model(), tokens, labels.reshape(-1)
        x = generator.standard_normal(self.shape, np.float32)
        return self.make_model(), x, generator.integers(10, size=len(x))


def loss_function(functional: Any) -> Callable[[Any, Any], Any]:
    """In our `nn.functional`, or in PyTorch's."""
    return lambda logits, labels: functional.cross_entropy(
        logits.flatten(0, -2) if logits.ndim > 2 else logits, labels
    )


def _mlp(*sizes: int, batch: int) -> Workload:
    title = f"MLP {'-'.join(map(str, sizes))}"
    return Workload(title, partial(models.MLP, list(sizes)), (batch, sizes[0]))


_TRANSFORMER = partial(models.SmallTransformer, image_size=28, width=64)
_WORDS = 50_257
_GPT2 = partial(models.CausalTransformer, _WORDS, max_length=1024, width=768, depth=12, heads=12)

WORKLOADS = {
    "mlp": _mlp(64, 64, 64, 10, batch=32),
    "wide-mlp": _mlp(784, 256, 256, 10, batch=128),
    "large-mlp": _mlp(1024, 1536, 1536, 10, batch=512),
    "cnn": Workload("small CNN, 28x28", models.SmallCNN, (64, 1, 28, 28)),
    "parallel-cnn": Workload("small CNN on 2 CPU ranks", models.SmallCNN, (64, 1, 28, 28), ranks=2),
    "transformer": Workload("small transformer, 28 tokens of 64", _TRANSFORMER, (32, 1, 28, 28)),
    **{
        f"resnet50-{batch}": Workload(
            "ResNet-50, 224x224", models.ResNet50, (batch, 3, 224, 224), needs_gpu=batch > 16
        )
        for batch in (1, 2, 4, 8, 16, 64, 256)
    },
    "gpt2": Workload(
        "transformer of GPT-2's size, 1024 tokens",
        _GPT2,
        (4, 1024),
        vocabulary=_WORDS,
        needs_gpu=True,
    ),
}
