"""A whole fused step of ResNet-50, at a small image size, against the NumPy back end."""

import numpy as np
import pytest

import amptutor as flow


def one_step(device):
    flow.manual_seed(0)
    model = flow.models.ResNet50(num_classes=10)
    # At the usual scale of 1, two correct float16 runs differ by more than half of the gradient.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            flow.nn.init.constant_(parameter, val=0.1)
    sgd = flow.optim.SGD(model.to(device).parameters(), lr=0.01, momentum=0.9)
    scaler = flow.amp.GradScaler(init_scale=64.0)
    loss_fn = flow.nn.functional.cross_entropy
    graph = flow.nn.TrainGraph(model, loss_fn, sgd, scaler=scaler, amp=flow.float16)
    before, run = model.state_dict(), flow.record(graph)
    graph(np.random.default_rng(seed=0).standard_normal((4, 3, 40, 40)), np.arange(4))
    change = [(p.detach() - before[name]).numpy().ravel() for name, p in model.named_parameters()]
    return run, np.concatenate(change)


@pytest.mark.slow
def test_a_step_agrees_with_numpy(device):
    flow.config.cpu_kernels = "numba"  # So that on the CPU, too, two back ends are compared.
    found, change = one_step(device)
    flow.config.cpu_kernels = "numpy"
    expected, expected_change = one_step("cpu")
    assert found.skipped.tolist() == expected.skipped.tolist() == [False]
    np.testing.assert_allclose(found.loss, expected.loss, rtol=2e-3)
    np.testing.assert_allclose(found.grad_norm, expected.grad_norm, rtol=2e-2)
    error = np.linalg.norm(change - expected_change) / np.linalg.norm(expected_change)
    print(f"The updates differ by {error:.1%}.")
    assert error < 0.1
