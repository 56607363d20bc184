"""How many kernels a whole training step launches."""

import numpy as np
import pytest

import amptutor as flow
from amptutor.backends.cuda import describe_launches
from tests.engine import launch_plan_of


def launches_of(model, shape):
    graph = flow.nn.TrainGraph(
        model,
        loss_fn=flow.nn.functional.cross_entropy,
        optimizer=flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        scaler=flow.amp.GradScaler(),
        amp=flow.float16,
    )
    plan = graph.explain(np.zeros(shape, np.float32), np.zeros(shape[0], np.int64))
    return describe_launches(launch_plan_of(plan._step.compilation, in_place=True)).launches


def test_the_small_mlp_takes_at_most_25():
    assert len(launches_of(flow.models.MLP([64, 64, 64, 10]), shape=(32, 64))) <= 25


@pytest.mark.slow
def test_resnet_50_takes_at_most_700():
    model = flow.models.ResNet50()
    for batch in (1, 2, 4, 8, 16):
        assert len(launches_of(model, shape=(batch, 3, 224, 224))) <= 700
