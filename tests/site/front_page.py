"""The graph on the site's first screen: small, and with an op of every class."""

import amptutor as flow
from amptutor.widgets import ColoringExplorer


class Classifier(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = flow.nn.Linear(64, 128)
        self.fc2 = flow.nn.Linear(128, 10)

    def forward(self, images):
        hidden = flow.nn.functional.gelu(self.fc1(images.flatten(start_dim=1)))
        return self.fc2(hidden)


def explorer():
    model = Classifier()
    sgd = flow.optim.SGD(model.parameters(), lr=0.05)
    loss_fn, scaler = flow.nn.functional.cross_entropy, flow.amp.GradScaler()
    graph = flow.nn.TrainGraph(model, loss_fn, sgd, scaler=scaler, amp=flow.float16)
    return ColoringExplorer(graph, flow.zeros(32, 8, 8), flow.zeros(32, dtype=flow.int64))
