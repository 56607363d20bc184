import functools

import pytest

import amptutor as flow
from tests.engine import HALVES


class TrainGraph(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.config.enable_amp(True)
        self.set_grad_scaler(
            flow.amp.GradScaler(
                init_scale=2.0**24, growth_factor=2.0, backoff_factor=0.5, growth_interval=50
            )
        )
        sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        warmup = flow.optim.lr_scheduler.WarmUpLR(
            sgd, warmup_factor=0.5, warmup_iters=4, warmup_method="linear"
        )
        self.add_optimizer(sgd, lr_sch=warmup)

    def build(self, x, y):
        loss = flow.nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        return loss


@functools.cache
def train_on_digits(half):
    flow.manual_seed(0)
    train, test = flow.data.digits()
    model = flow.models.MLP([64, 64, 64, 10]).to(flow.default_device())
    graph = TrainGraph(model)
    graph.config.enable_amp(half is not None, dtype=half or flow.float16)
    graph.explain(train.x[:32], train.y[:32])
    run = flow.record(graph)
    for x, y in train.batches(batch_size=32, steps=1000):
        graph(x, y)
    return run, test.accuracy(model)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_precision_learns_the_digits_as_float32_does(half):
    _, accuracy = train_on_digits(half)
    assert accuracy > 0.95
    assert accuracy == pytest.approx(train_on_digits(None)[1], abs=0.02)


def test_the_float16_run_has_its_opening_skips_its_warm_up_and_a_saw_tooth():
    run, _ = train_on_digits(flow.float16)
    assert run.skipped[:3].all() and run.skipped[100:].any()
    assert (run.next_loss_scale > run.loss_scale).any()
    assert run.lr[~run.skipped][:6] == pytest.approx([0.025, 0.03125, 0.0375, 0.04375, 0.05, 0.05])
    assert len(run.plot().axes) >= 3
