"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

from amptutor import nn
from amptutor.frontend import Tensor
from amptutor.support.checks import check_choice

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "tanh": nn.functional.tanh,
    "sigmoid": nn.functional.sigmoid,
    "gelu": nn.functional.gelu,
    "silu": nn.functional.silu,
}


class MLP(nn.Module):
    """Linear layers `fc1`, `fc2` and so on between `sizes`, with an activation between them.

    `init="he"` draws weights with variance 2 / fan_in and zeroes the biases. `init="default"`
    keeps PyTorch's smaller weights, under which deep networks have tiny gradients.
    """

    def __init__(self, sizes: Sequence[int], *, activation: str = "relu", init: str = "he") -> None:
        super().__init__()
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ValueError(f"sizes must list two or more widths, as [64, 10], but got {sizes!r}.")
        self.activation = check_choice("activation", activation, tuple(_ACTIVATIONS))
        check_choice("init", init, ("he", "default"))
        for number, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=1):
            layer = nn.Linear(inputs, outputs)
            if init == "he" and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
            self.add_module(f"fc{number}", layer)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.children()
        for layer in hidden:
            x = _ACTIVATIONS[self.activation](layer(x))
        logits: Tensor = last(x)
        return logits
