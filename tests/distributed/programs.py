"""What the ranks run, in the tests of the CPU and of the CUDA emulated GPU."""

import numpy as np
import pytest

import amptutor as flow
from amptutor import nn
from amptutor.distributed import rank, world_size
from tests.engine import batch, bits, full_graph


def parallel(graph):
    graph.config.enable_data_parallel(mode=True)
    return graph


def train_on_digits(*, amp, device="cpu", kernels="numpy", convolutional=False, accumulation=1):
    """The whole batch is 48 for any number of ranks. Only rank 0 has the right seed."""
    flow.config.cpu_kernels, flow.config.cpu_threads = kernels, 2
    flow.manual_seed(rank())
    model = flow.models.MLP(sizes=[64, 32, 10])
    if convolutional:
        layers = [nn.Conv2d(1, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(512, 10))
    model.to(device)
    groups = [{"params": model.parameters(), "clip_grad_max_norm": 0.5}]
    sgd = flow.optim.SGD(groups, lr=0.1, momentum=0.9)
    scaler = flow.amp.GradScaler(init_scale=2.0**10) if amp is flow.float16 else None
    graph = nn.TrainGraph(model, nn.functional.cross_entropy, sgd, amp=amp, scaler=scaler)
    graph.config.set_gradient_accumulation_steps(accumulation)
    graph.config.enable_data_parallel(mode=world_size() > 1)
    run = flow.record(graph)
    for x, y in flow.data.digits()[0].batches(batch_size=48 // world_size(), steps=8):
        graph(x.reshape(-1, 1, 8, 8) if convolutional else x, y)
    weights = np.concatenate([p.numpy().ravel() for p in model.parameters()])
    return {"weights": weights, "loss": run.loss, "norm": run.grad_norm, "device": graph.device}


def overflow_on_one_rank(*, device="cpu", kernels="numpy"):
    """Step 1 has an injected inf on the last rank, and step 3 a real overflow on the first."""
    flow.config.cpu_kernels = kernels
    graph = parallel(full_graph(device))
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=2.0**8))
    run, models = flow.record(graph), []
    for step in range(5):
        x, y = batch(seed=10 * step + rank())
        if (step, rank()) == (1, world_size() - 1):
            graph.inject_overflow()
        graph(x * 1e6 if (step, rank()) == (3, 0) else x, y)
        models.append(bits(graph.model.state_dict()))
    return run.skipped.tolist(), run.next_loss_scale.tolist(), models, bits(graph.state_dict())


def assert_all_skip_together(results):
    skipped, scales, models, _ = results[0]
    assert all(result == results[0] for result in results)
    assert skipped == [False, True, False, True, False]
    assert scales == [256, 128, 128, 64, 64]
    assert [models[i] == models[i - 1] for i in range(1, 5)] == skipped[1:]


def assert_match(results, alone, tolerance):
    for name in ("weights", "loss", "norm"):
        assert all(result[name].tobytes() == results[0][name].tobytes() for result in results)
        np.testing.assert_allclose(results[0][name], alone[name], rtol=tolerance, atol=tolerance)


def go_separate_ways(*, device="cpu"):
    """Each thing that one rank alone may do between steps. The state after each step."""
    graph, states = parallel(full_graph(device)), []

    def step(rows=8, label=None):
        x, y = batch(seed=10 * len(states) + rank(), rows=rows)
        graph(x, y if label is None else np.full_like(y, label))
        states.append(bits(graph.state_dict()))

    step()
    step(rows=8 - 3 * rank())
    if rank() == 0:
        graph.register_tensor_hook(lambda step, statistics: None, every=2)
        graph.explain(*batch())
    step()
    with flow.no_grad():
        if rank() == 1:
            graph.model[0].weight.copy_(100.0)
            graph.model(flow.tensor(batch()[0], device=device))  # It moves the running statistics.
    step()
    with pytest.raises(ValueError, match="7" if rank() == 1 else "rank 1 has a bad label"):
        step(label=7 if rank() == 1 else None)
    assert bits(graph.state_dict()) == states[-1]
    step()
    graph.config.enable_data_parallel(mode=False)
    graph(*batch(seed=rank()))
    parallel(graph)
    step()
    return states, float(graph.model[0].weight.max())
