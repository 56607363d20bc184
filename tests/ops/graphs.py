"""A graph of one function."""

import amptutor as flow


class FunctionGraph(flow.nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *inputs):
        return self.function(*inputs)
