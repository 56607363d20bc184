"""The calls that OneFlow's AMP tutorial makes, with its sizes and its column of labels."""

import pytest

import amptutor as flow
import amptutor.nn as nn


@pytest.mark.parametrize("scales", [False, True], ids=["AMP", "AMP and a scaler"])
def test_a_graph_that_returns_its_predictions_learns(scales):
    device = "cuda" if flow.cuda.is_available() else "cpu"
    network = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    network.train()
    criterion = nn.CrossEntropyLoss().to(device)

    class Step(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.network, self.criterion = network, criterion
            self.add_optimizer(flow.optim.SGD(network.parameters(), lr=1e-3))
            self.config.enable_amp(True)
            if scales:
                rule = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 1000}
                self.set_grad_scaler(flow.amp.GradScaler(init_scale=3000, **rule))

        def build(self, x, labels):
            logits = self.network(x)
            self.criterion(logits, labels).backward()
            return logits

    step, labels = Step(), flow.ones(128, 1, dtype=flow.int64).to(device)
    outputs = [step(flow.randn(128, 256).to(device), labels) for _ in range(100)]
    first, last = (criterion(outputs[i].float(), labels.flatten()).item() for i in (0, -1))
    assert last < first - 0.3
