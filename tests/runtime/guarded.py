"""What the tests of guards call."""

import numpy as np

from amptutor import nn

X = np.ones(1, np.float32)


class Run(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, *inputs):
        return self.model(*inputs)


def module(forward, **attributes):
    made = type("Made", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def three_calls(graph):
    return [graph(X).item() for _ in range(3)]
