import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, minimizing

KIB = 1024


@pytest.mark.parametrize(("rows", "without_amp", "with_amp"), [(2, 260, 290), (512, 1280, 800)])
def test_amp_costs_memory_at_a_small_batch_and_saves_at_a_large_one(rows, without_amp, with_amp):
    layer = nn.Linear(128, 128, bias=False)
    adam = flow.optim.Adam(layer.parameters())
    graph = minimizing(lambda x: layer(x).relu().sum(), layer, adam, amp=flow.float16)
    cost = graph.explain(np.zeros((2 * rows, 128))).cost()
    for side in (cost.without_amp, cost.with_amp):
        assert (side.masters, side.gradients, side.optimizer_state) == (
            64 * KIB,
            64 * KIB,
            128 * KIB,
        )
    assert (cost.without_amp.half_copies, cost.with_amp.half_copies) == (0, 32 * KIB)
    # The layer's input and relu's result wait for the backward pass.
    assert cost.without_amp.activations == 2 * cost.with_amp.activations == 2 * rows * KIB
    assert (cost.without_amp.total, cost.with_amp.total) == (without_amp * KIB, with_amp * KIB)
    # Six bytes an element: the input one way, and the weight and the result both ways.
    assert cost.with_amp.cast == 6 * (2 * 128 * 128 + 3 * 2 * rows * 128)
    assert cost.without_amp.cast == 0
    assert f"{with_amp:,.1f}" in str(cost) and "with float16" in str(cost)


def test_inference_holds_what_is_alive_at_once_and_amp_need_not_be_on():
    cost = FunctionGraph(lambda x: (x @ x).T.relu().relu()).explain(np.eye(16)).cost()
    assert cost.without_amp.total == cost.without_amp.activations == 2 * KIB
    assert cost.with_amp.activations == 1.5 * KIB  # at either cast


@pytest.mark.parametrize("views", [lambda y: (y, y), lambda y: (y, y[0]), lambda y: y.chunk(2)])
def test_outputs_that_share_memory_count_once(views):
    cost = FunctionGraph(lambda x: views(x @ x)).explain(np.eye(16)).cost()
    assert cost.without_amp.activations == 2 * KIB


@pytest.mark.slow
def test_resnet50_activations_in_float16_are_at_most_55_percent():
    from amptutor.kernels.memory import plan_memory
    from tests.engine import launch_plan_of

    model, arenas = flow.models.ResNet50(), []
    for amp in (None, flow.float16):
        sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = amp and flow.amp.GradScaler()
        graph = nn.TrainGraph(model, nn.functional.cross_entropy, sgd, amp=amp, scaler=scaler)
        plan = graph.explain(np.zeros((16, 3, 224, 224), np.float32), np.zeros(16, int))
        schedule = launch_plan_of(plan._step.compilation, in_place=True)
        arenas.append(plan_memory(schedule, lambda dtype: dtype.itemsize).size)
    cost = plan.cost()
    assert cost.with_amp.activations <= 0.55 * cost.without_amp.activations
    assert arenas[1] - cost.with_amp.half_copies <= 0.55 * arenas[0]
