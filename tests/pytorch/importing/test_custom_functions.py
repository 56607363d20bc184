"""An `autograd.Function` keeps its backward, and a checkpoint its gradients."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amptutor as flow
from tests.pytorch.importing.comparing import (
    Function,
    Inference,
    assert_close,
    assert_same_gradients,
    assert_same_results,
)

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        with torch.no_grad():
            return (x > 0).to(x.dtype) * 2 - 1

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 1] = 0
        return passed


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x, strength=0.5):
        return x.view_as(x)

    @staticmethod
    def setup_context(context, inputs, output):
        context.strength = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Several(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        product, flags = x * y, (x > y).float()
        context.save_for_backward(product)
        context.mark_non_differentiable(flags)
        return product, x + y, flags

    @staticmethod
    def backward(context, first, second, _):
        return first * context.saved_tensors[0].sinh(), 3 * second


sign = Sign.apply


def test_the_backward_is_the_functions_own():
    def function(x):
        return [sign(x) * x, Reversal.apply(x).relu(), *Several.apply(x, x.cos()), sign(x.detach())]

    model, x = Function(function, shape=(3, 4)), torch.randn(3, 4)
    imported = flow.from_torch(model, example_args=(torch.randn(3, 4),))
    assert model.weight.grad is None
    assert [result.requires_grad for result in imported(x)] == [True] * 4 + [False] * 2
    assert_same_results(imported, model, x)


class Binary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(sign(self.first(x)))


def test_it_trains_in_a_graph_under_amp():
    model, x, y = Binary(), torch.randn(8, 4), torch.randint(2, (8,))
    imported = flow.from_torch(model, example_args=(x,))
    sgd, loss_fn = flow.optim.SGD(imported.parameters(), lr=1), flow.nn.functional.cross_entropy
    graph = flow.nn.TrainGraph(imported, loss_fn, sgd, amp=flow.bfloat16, policy="pytorch")
    graph(x, y)
    nn.functional.cross_entropy(model(x), y).backward()
    expected = model.first.weight - model.first.weight.grad
    assert_close(imported.first.weight, expected, tolerance=5e-3)
    assert not torch.allclose(expected, model.first.weight, atol=1e-2)


class Recompute(torch.autograd.Function):
    """A checkpoint that is written by hand. Its backward calls `backward`."""

    @staticmethod
    def forward(context, block, x):
        context.block, context.x = block, x
        with torch.no_grad():
            return block(x)

    @staticmethod
    def backward(context, gradient):
        x = context.x.detach().requires_grad_()
        with torch.enable_grad():
            context.block(x).backward(gradient)
        return None, x.grad


class Stack(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.stem, self.block, self.head = call, *(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.head(self.call(self.block, self.stem(x)))


def compare_gradients(imported, model, x):
    imported(x).square().sum().backward()
    model(x).square().sum().backward()
    assert_same_gradients(imported, model)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_keeps_every_gradient(reentrant):
    model = Stack(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    x = torch.randn(3, 4)
    compare_gradients(flow.from_torch(model, example_args=(x,)), model, x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_after_frozen_layers_trains_nothing_as_in_pytorch():
    model = Stack(lambda block, x: checkpoint(block, x, use_reentrant=True))
    x = torch.randn(3, 4)
    imported = flow.from_torch(model, example_args=(x,))
    model.stem.requires_grad_(False)
    imported.stem.requires_grad_(False)
    with pytest.warns(UserWarning, match="parameters inside it get no gradient"):
        compare_gradients(imported, model, x)
    assert imported.block.weight.grad is None


def test_a_backward_that_cannot_be_imported_is_named_in_every_report():
    model, x = Stack(lambda block, x: Recompute.apply(block, x)), torch.randn(3, 4)
    with pytest.warns(UserWarning, match=r"backward is not imported.*\n.*Recompute.apply"):
        imported = flow.from_torch(model, example_args=(x,))
    compare_gradients(imported, model, x)
    for _ in range(2):
        assert "backward is not imported" in str(flow.diagnose(Inference(imported), x))
