import pytest
import torch

import amptutor as flow
from amptutor.amp import Recipe, use_recipe
from tests.engine import FunctionGraph


@pytest.mark.parametrize("preset", ["mxfp4", "fp8_delayed"])
def test_eager_code_names_an_imported_models_layers_as_a_graph_does(preset):
    torch.manual_seed(0)
    original, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))), torch.randn(4, 8)
    model, x = flow.from_torch(original, (x,)), x.numpy()
    recipe = Recipe.preset(preset).replace(exclude=["2"])
    graph = FunctionGraph(model, model=model)
    graph.config.set_recipe(recipe)
    for _ in range(2):
        with use_recipe(recipe):
            quantized = model(x)
        assert quantized.tolist() == graph(x).tolist() != model(x).tolist()
