"""The exercises on custom ops."""

from collections.abc import Callable, Mapping

import numpy as np

import amptutor as flow
from amptutor.lessons.checking import (
    exercise,
    given_as,
    require,
    returned_tensor,
)
from amptutor.lessons.graphs import Forward
from amptutor.ops import BUILT_IN

_CLASSES = {
    "cosh": ("black", "What is cosh(12), and where does float16 end?"),
    "channel_shuffle": ("clear", "Does it compute any new value?"),
    "hard_swish": ("gray", "Can its result be larger than its input? Is the result exact?"),
    "bilinear": ("white", "Which hardware would run it?"),
}


@exercise
def check_classes(classes: Mapping[str, str]) -> str:
    """A class for each of four ops."""
    given_as(classes, dict, "a dict")
    for name, (right, question) in _CLASSES.items():
        require(name in classes, f"Give `{name}` a class too.")
        answer = str(classes[name]).strip().lower().replace("grey", "gray")
        require(
            answer in ("white", "black", "gray", "clear"),
            f"For `{name}`, choose white, black, gray or clear, not `{classes[name]!r}`.",
        )
        require(answer == right, f"`{name}` is not {answer}. {question}")
    return "Range decides black, exactness decides clear, and tensor cores decide white."


# Words of the error that each slip raises, and what the slip is.
_SLIPS_WITH_MAX = {
    "`if tensor:`": "It branches on a tensor, as Python's `if` and `max` do, and an op cannot.",
    "Extremum": "A tensor's `max(0)` or `min(0)` reduces along axis 0.",
}
_TRACED = (
    "Your function is traced, on tensors that have no values, so NumPy, `math` and `.item()` "
    "cannot read them. Use the tensor's own ops, such as `x.exp()`."
)
_POINTS = np.array([0.5, 0, -0.5, 3, -3, 5.5, -8, 30, 200, -200, 90, -90, 6e4], dtype=np.float32)


@exercise
def check_softplus(op: Callable[[flow.Tensor], flow.Tensor]) -> str:
    """Softplus as one gray op, with a right gradient and no overflow inside."""
    x = flow.tensor(_POINTS, requires_grad=True)
    try:
        result = returned_tensor(op(x), "my_softplus")
    except (flow.GraphError, TypeError) as error:
        for sign, slip in _SLIPS_WITH_MAX.items():
            require(sign not in str(error), f"{slip} The larger of each x and 0 is `x.relu()`.")
        require("inside build" not in str(error), _TRACED)
        raise
    require(result.shape == x.shape, f"For a shape of {x.shape} it returns {result.shape}.")
    for point, value in zip(_POINTS, result.detach().numpy(), strict=True):
        expected = np.logaddexp(0, point)
        found = f"At {point:g} it returns {value:.5g}, and softplus is {expected:.5g}."
        require(
            np.isfinite(value) or abs(point) < 89,
            f"{found} `exp` cannot overflow if it never sees a positive number, and softplus(x) "
            "is also relu(x) + log(1 + exp(−|x|)).",
        )
        require(np.isclose(value, expected, rtol=1e-4, atol=1e-6), found)

    _, *middle, _ = Forward(lambda a: op(a @ a) @ a).explain(flow.ones(2, 2)).ops
    require(len(middle) == 1, f"It is {len(middle)} ops. Make it one, with `flow.custom_op`.")
    require(middle[0].op not in BUILT_IN, "That op is built in. Make yours with `flow.custom_op`.")

    arriving = np.linspace(-8, 7, len(_POINTS), dtype=np.float32)
    (result * flow.tensor(arriving)).sum().backward()
    assert x.grad is not None
    gradient, slope = x.grad.numpy(), flow.sigmoid(flow.tensor(_POINTS)).numpy()
    require(
        not np.allclose(gradient, slope, atol=1e-5),
        "The values are right, but the backward function ignores `grad`. That breaks the chain "
        "rule, and drops the loss scale.",
    )
    for point, grad, found, expected in zip(_POINTS, arriving, gradient, slope, strict=True):
        require(
            np.isclose(found, grad * expected, atol=1e-4),
            f"At {point:g}, with a `grad` of {grad:g}, the backward function returns {found:.4g}. "
            f"The slope there is {expected:.4g}.",
        )
    require(
        middle[0].op_class == "gray",
        f"Values and gradients are right, but its `op_class` is {middle[0].op_class}. It rounds, "
        "and is no matmul, and what fits float16 on the way in fits on the way out.",
    )
    return "One gray op, right in value and gradient from −200 to 60,000."
