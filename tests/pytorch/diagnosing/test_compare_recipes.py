"""`flow.pytorch.compare_recipes`: the layers that it finds, and their operands."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amptutor as flow

ALL = ["output", "grad_input", "grad_weight"]


def compared(model, *args, **options):
    options = {"recipes": "mxfp8", "loss_fn": lambda y: y.square().mean()} | options
    return flow.pytorch.compare_recipes(model, args, **options)


def errors(table):
    return [entry.error for entries in table.errors.values() for entry in entries]


def matmuls(table, layer):
    return [entry.matmul for entry in table.errors["mxfp8"] if entry.layer == layer]


class Spelled(nn.Module):
    """Two layers with an in-place op between them."""

    def __init__(self, apply):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Parameter(torch.randn(6, 8)), nn.Parameter(torch.randn(4, 6))
        self.layer = apply

    def forward(self, x):
        return self.layer(self.layer(x, self.first).relu_(), self.second)


@pytest.mark.parametrize(
    "apply",
    [
        F.linear,
        lambda x, w: F.linear(input=x, weight=w * 1, bias=torch.zeros(len(w))),
        lambda x, w: x @ w.T,
        lambda x, w: torch.addmm(torch.zeros(len(w)), x.flatten(0, 1), w.T).view(2, 5, -1),
        lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
    ],
)
def test_any_spelling_of_a_layer_gives_the_table_of_the_same_graph(apply):
    model, x = Spelled(apply), torch.randn(2, 5, 8)
    ours = flow.nn.Sequential(
        flow.nn.Linear(8, 6, bias=False), flow.nn.ReLU(), flow.nn.Linear(6, 4, bias=False)
    )
    weights = (flow.tensor(w.detach().numpy()) for w in model.parameters())
    ours.load_state_dict(dict(zip(["0.weight", "2.weight"], weights, strict=True)))
    sgd = flow.optim.SGD(ours.parameters(), lr=0.1)
    graph = flow.nn.TrainGraph(ours, flow.nn.functional.mse_loss, sgd)
    recipes = ["fp8_rowwise", "nvfp4"]
    expected = flow.compare_recipes(graph, x.numpy(), flow.zeros(2, 5, 4), recipes=recipes)
    assert len(errors(expected)) == 10
    assert errors(compared(model, x, recipes=recipes)) == pytest.approx(errors(expected), rel=1e-3)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_projections_inside_attention_are_layers(is_frozen):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(not is_frozen)
    table = compared(model.train(not is_frozen), torch.randn(2, 5, 8))
    assert table.layers == ("self_attn/linear_0", "self_attn.out_proj", "linear1", "linear2")
    assert matmuls(table, "self_attn.out_proj") == (["output"] if is_frozen else ALL)
    assert ("judges inference" in str(table.notes)) == is_frozen


@pytest.mark.slow
def test_gpt2_has_four_layers_in_a_block_and_a_tied_head():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64, n_positions=16)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(64, (2, 16))
    table = flow.pytorch.compare_recipes(model, {"input_ids": tokens, "labels": tokens})
    inner = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert list(table.layers) == [*(f"transformer.h.0.{name}" for name in inner), "lm_head"]
    assert all(matmuls(table, layer) == ALL for layer in table.layers)
    assert table.over_limit("mxfp8") == []
    assert table.worst("tf32").error < 0.001 < 0.02 < table.worst("mxfp8").error < 0.06
    assert "Not measured" not in str(table)


def test_it_leaves_the_model_as_it_was_and_names_what_it_did_not_measure():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(8, 4))
    x = torch.randn(4, 2, 8)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    table = compared(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert table.layers == ("3",) and "used their weights: 0." in str(table.notes)


def test_a_measured_weight_does_not_hide_another_of_its_module():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Parameter(torch.randn(3, 8))
            self.experts = nn.Parameter(torch.randn(3, 8, 8))

        def forward(self, x):
            return (x.expand(3, -1, -1) @ self.experts) * F.linear(x, self.router).T[..., None]

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    table = compared(nn.Sequential(normed, Experts()), torch.randn(4, 8))
    assert table.layers == ("0", "1") and "used their weights: 1.experts." in str(table.notes)


def test_the_loss_scale_reaches_unscaled_gradients():
    model, x = nn.Linear(8, 64), torch.randn(256, 8)
    unscaled, scaled = (
        compared(model, x, recipes="fp8_unscaled", loss_scale=s) for s in (1, 2**14)
    )
    assert unscaled.worst("fp8_unscaled").flushed == 1 and not scaled.over_limit("fp8_unscaled")


def test_a_graph_is_sent_to_its_own_function():
    with pytest.raises(TypeError, match="use flow.compare_recipes"):
        compared(flow.nn.Linear(2, 2), torch.zeros(2))
