"""Compares an import with the PyTorch module that it came from."""

import numpy as np
import torch

import amptutor as flow


class Function(torch.nn.Module):
    """A function as a PyTorch module. Its first argument is multiplied by a parameter of ones."""

    def __init__(self, function, shape):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return self.function(x * self.weight)


class Inference(flow.nn.Graph):
    def __init__(self, model, amp=flow.float16, policy="pytorch"):
        super().__init__()
        self.model = model
        self.config.enable_amp(amp is not None, dtype=amp or flow.float16, policy=policy)

    def build(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def assert_close(ours, theirs, tolerance=1e-4, name=""):
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape and ours.dtype.numpy == expected.dtype, name
    limit = tolerance * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0) + 1e-7
    np.testing.assert_allclose(ours.numpy(), expected, rtol=0, atol=limit, err_msg=name)


def assert_same_gradients(imported, model, tolerance=1e-4):
    """Each within a share of the largest, since a key's bias has a true gradient of 0."""
    ours, theirs = dict(imported.named_parameters()), dict(model.named_parameters())
    assert list(ours) == list(theirs)
    largest = max(float(p.grad.abs().max()) for p in theirs.values() if p.grad is not None)
    assert largest > 0
    for name, parameter in theirs.items():
        assert (ours[name].grad is None) == (parameter.grad is None), name
        if parameter.grad is not None:
            limit = tolerance * (float(parameter.grad.abs().max()) + 1e-2 * largest)
            np.testing.assert_allclose(
                ours[name].grad.float().numpy(),
                parameter.grad.float().numpy(),
                rtol=0,
                atol=limit,
                err_msg=name,
            )


def assert_same_results(imported, model, x):
    """Of a model that returns several tensors: each one, and the gradients of a random sum."""
    our_loss = their_loss = 0
    for number, (ours, theirs) in enumerate(zip(imported(x), model(x), strict=True)):
        assert_close(ours, theirs, name=f"result {number}")
        if theirs.requires_grad:
            weights = torch.randn(theirs.shape)
            our_loss += (ours * flow.tensor(weights, device=ours.device)).sum()
            their_loss += (theirs * weights).sum()
    our_loss.backward()
    their_loss.backward()
    assert_same_gradients(imported, model)
