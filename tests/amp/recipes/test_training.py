"""The scaled 8-bit presets train as float32 does."""

import functools

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn

pytestmark = pytest.mark.slow
SCALED = ["fp8_tensorwise", "fp8_delayed", "fp8_rowwise", "fp8_blockwise", "mxfp8"]


@functools.cache
def mean_accuracy(kind, recipe):
    """Over three seeds, and measured under the recipe too."""
    train, test = flow.data.digits(images=kind == "transformer")
    accuracies = []
    for seed in range(3):
        flow.manual_seed(seed)
        if kind == "mlp":
            model = flow.models.MLP([64, 64, 64, 10])
            optimizer = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        else:
            model = flow.models.SmallTransformer()
            optimizer = flow.optim.AdamW(model.parameters(), lr=3e-3)
        decay = flow.optim.lr_scheduler.CosineDecayLR(optimizer, decay_steps=300)
        graph = nn.TrainGraph(model, nn.CrossEntropyLoss(), optimizer, lr_sch=decay, recipe=recipe)
        for batch in train.batches(batch_size=64 if kind == "mlp" else 32, steps=300, seed=seed):
            graph(*batch)
        with flow.amp.use_recipe(recipe):
            accuracies.append(test.accuracy(model))
    return np.mean(accuracies)


@pytest.mark.parametrize("recipe", SCALED)
@pytest.mark.parametrize("kind", ["mlp", "transformer"])
def test_accuracy_is_within_two_points_of_float32(kind, recipe):
    assert mean_accuracy(kind, None) > 0.9
    assert mean_accuracy(kind, recipe) == pytest.approx(mean_accuracy(kind, None), abs=0.02)
