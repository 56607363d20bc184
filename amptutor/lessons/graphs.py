"""The graph in which checks try out a learner's module or function."""

from collections.abc import Callable
from typing import Any

import amptutor as flow


class Forward(flow.nn.Graph):
    """A model's forward pass under float16 AMP."""

    def __init__(
        self, model: Callable[..., Any], policy: flow.amp.Policy | str = "default"
    ) -> None:
        super().__init__()
        self.model = model
        self.config.enable_amp(True, dtype=flow.float16, policy=policy)

    def build(self, *inputs: Any) -> Any:
        return self.model(*inputs)
