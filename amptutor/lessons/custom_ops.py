"""The exercises on custom ops."""

from collections.abc import Callable, Mapping

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import exercise, require
from amptutor.lessons.graphs import Forward

_CLASSES = {
    "cosh": ("black", "What is cosh(12), and where does float16 end?"),
    "channel_shuffle": ("clear", "Does it compute any new value?"),
    "hard_swish": ("gray", "Can its result be larger than its input? Is the result exact?"),
    "bilinear": ("white", "Which hardware would run it?"),
}


@exercise
def check_classes(classes: Mapping[str, str]) -> str:
    """A class for each of four ops."""
    for name, (right, question) in _CLASSES.items():
        require(name in classes, f"Give `{name}` a class too.")
        require(classes[name] == right, f"`{name}` is not {classes[name]}. {question}")
    return "Range decides black, exactness decides clear, and tensor cores decide white."


@exercise
def check_softplus(op: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """Softplus as one gray op, with a right gradient and no overflow inside."""
    points = np.array([-200, -3, 0, 0.5, 3, 200], dtype=np.float32)
    x = flow.tensor(points, requires_grad=True)
    result = op(x)
    for point, value in zip(points, result.numpy(), strict=True):
        require(
            np.isfinite(value),
            f"At {point:g} it returns {value}. Rewrite it so that `exp` never sees a positive "
            "number: softplus(x) = max(x, 0) + log(1 + exp(−|x|)).",
        )
        expected = np.logaddexp(0, point)
        require(
            np.isclose(value, expected, rtol=1e-4, atol=1e-6),
            f"At {point:g} it returns {value:.5g}, and softplus is {expected:.5g}.",
        )

    (result * 8).sum().backward()
    assert x.grad is not None
    gradient, slope = x.grad.numpy(), flow.sigmoid(flow.tensor(points)).numpy()
    require(
        not np.allclose(gradient, slope, atol=1e-5),
        "The values are right, but the backward function ignores `grad`. That breaks the chain "
        "rule, and drops the loss scale.",
    )
    require(
        np.allclose(gradient, 8 * slope, atol=1e-4),
        f"At {points.tolist()} its slopes are {np.round(gradient / 8, 3)}, and the sigmoid is "
        f"{np.round(slope, 3)}.",
    )

    _, *middle, _ = Forward(lambda a: op(a @ a) @ a).explain(flow.ones(2, 2)).ops
    require(len(middle) == 1, f"It is {len(middle)} ops. Make it one, with `flow.custom_op`.")
    require(
        middle[0].op_class == "gray",
        f"Values and gradients are right, but its `op_class` is {middle[0].op_class}. It rounds, "
        "and its result is never much larger than its input.",
    )
    return "One gray op, right in value and gradient from −200 to 200."
