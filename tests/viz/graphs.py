"""Small graphs that have something of everything that a picture must show."""

import numpy as np

import amptutor as flow

X, Y = np.zeros((32, 64), dtype=np.float32), np.zeros(32, dtype=np.int64)
IMAGES = np.zeros((2, 3, 32, 32), dtype=np.float32)
HOSTILE = '<img src=x onerror=f()> &amp; "\\N" &lt\\'


def training(model, *, amp=flow.float16, policy="default"):
    sgd = flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return flow.nn.TrainGraph(
        model,
        flow.nn.functional.cross_entropy,
        sgd,
        lr_sch=flow.optim.lr_scheduler.WarmUpLR(sgd, warmup_iters=4),
        scaler=flow.amp.GradScaler(),
        amp=amp,
        policy=policy,
    )


def mlp(**options):
    return training(flow.models.MLP([64, 64, 64, 10]), **options)


class Gated(flow.nn.Module):
    """Each of the six sweeps adds an op here."""

    def __init__(self):
        super().__init__()
        self.first = flow.nn.Linear(64, 32)
        self.second = flow.nn.Linear(32, 32)
        self.last = flow.nn.Linear(32, 10)

    def forward(self, x):
        hidden = self.first(x.flatten(start_dim=1))
        hidden = hidden.tanh()
        hidden = self.second(hidden.relu()).relu()
        gate = hidden.exp()
        return self.last(gate.sigmoid() * hidden)


class WithRegion(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = flow.nn.Linear(64, 32)
        self.second = flow.nn.Linear(32, 32)
        self.last = flow.nn.Linear(32, 10)

    def forward(self, x):
        hidden = self.first(x)
        with flow.amp.auto_cast(enable=False):
            careful = self.second(hidden).tanh()
        return self.last(careful + hidden)


class Named(flow.nn.Module):
    """A block of two ops, a lone layer and a parameter, all with the given name."""

    def __init__(self, name):
        super().__init__()
        self.names = name, f"{name}!", f"{name}?"
        setattr(self, self.names[0], flow.nn.Sequential(flow.nn.Linear(64, 10), flow.nn.ReLU()))
        setattr(self, self.names[1], flow.nn.Linear(10, 10))
        setattr(self, self.names[2], flow.nn.Parameter(flow.ones(10)))

    def forward(self, x):
        block, layer, gain = (getattr(self, name) for name in self.names)
        return layer(block(x)) * gain


class Chain(flow.nn.Graph):
    """An inference graph of this many ops, with no module to fold."""

    def __init__(self, length):
        super().__init__()
        self.length = length
        self.weight = flow.nn.Parameter(flow.ones(64, 64))
        self.config.enable_amp(True)

    def build(self, x):
        for _ in range(self.length // 2):
            x = (x @ self.weight).tanh()
        return x
