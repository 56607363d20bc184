"""Recipes on the device: the recorded results, and the CPU's training."""

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from tests.amp.recipes import recorded

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", recorded.CASES, ids=lambda case: case["name"])
def test_recorded_results(case, mode):
    recorded.check(case, mode, "cuda")


@pytest.mark.parametrize("preset", ["fp8_delayed", "nvfp4"])
def test_a_recipe_with_state_and_chance_trains_as_on_the_cpu(preset):
    x, y = np.random.default_rng(0).standard_normal((20, 24)).astype(np.float32), np.arange(20) % 3

    def losses(device):
        flow.manual_seed(0)
        model = nn.Linear(24, 3).to(device, flow.bfloat16)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.5, weight_rounding="stochastic")
        graph = nn.TrainGraph(model, nn.functional.cross_entropy, optimizer, recipe=preset)
        return [graph(flow.tensor(x, flow.bfloat16, device), y).item() for _ in range(4)]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=2**-7)
