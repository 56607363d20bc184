"""How many kernels a whole training step launches."""

import pytest

import amptutor as flow
from amptutor.backends.cuda import describe_launches
from tests.backends.cuda.launch_plans import step_plan_of


def launches_of(model, shape):
    return describe_launches(step_plan_of(model, shape=shape)).launches


def test_the_small_mlp_takes_at_most_25():
    assert len(launches_of(flow.models.MLP([64, 64, 64, 10]), shape=(32, 64))) <= 25


@pytest.mark.slow
def test_resnet_50_takes_at_most_700():
    model = flow.models.ResNet50()
    for batch in (1, 2, 4, 8, 16):
        assert len(launches_of(model, shape=(batch, 3, 224, 224))) <= 700
