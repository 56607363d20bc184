"""Compares a module with its PyTorch counterpart, given the same weights."""

import numpy as np
import torch

import amptutor as flow


def copy_weights(ours, theirs):
    """Strictly, so the state dicts must have the same keys and shapes."""
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})


def relative_error(actual, expected):
    actual, expected = actual.numpy().astype(np.float64), expected.detach().double().numpy()
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_same_state(ours, theirs, *, tolerance):
    expected = theirs.state_dict()
    for name, value in ours.state_dict().items():
        assert relative_error(value, expected[name]) <= tolerance, name


def assert_same_pass(ours, theirs, arrays, device, *, tolerance):
    """Runs both forward and backward, and compares outputs, gradients and statistics."""
    actual = ours(*(flow.tensor(array, device=device) for array in arrays))
    expected = theirs(*map(torch.tensor, arrays))
    assert relative_error(actual, expected) <= tolerance
    if expected.requires_grad:
        upstream = np.random.default_rng(1).standard_normal(actual.shape).astype(np.float32)
        actual.backward(gradient=flow.tensor(upstream, device=device))
        expected.backward(gradient=torch.tensor(upstream))
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, theirs.get_parameter(name).grad) <= tolerance, name
    assert_same_state(ours, theirs, tolerance=tolerance)
