"""What the rows of the table are made of."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Input(NamedTuple):
    """Floating data takes the dtype under test, unless it has a `dtype` of its own."""

    draw: Callable[[np.random.Generator], np.ndarray]
    dtype: str | None = None
    requires_grad: bool = True


def normal(*shape, scale=1.0):
    return Input(lambda rng: scale * rng.standard_normal(shape))


def uniform(*shape, low=0.5, high=2.0):
    return Input(lambda rng: rng.uniform(low, high, shape))


def ties(*shape):
    """Only -1, 0 and 1, so that maxima are shared and kinks are hit."""
    return Input(lambda rng: rng.integers(-1, 2, shape).astype(float))


def integers(*shape, low=0, high=4, dtype="int64"):
    return Input(lambda rng: rng.integers(low, high, shape), dtype, requires_grad=False)


def mask(*shape):
    return Input(lambda rng: rng.random(shape) < 0.5, "bool", requires_grad=False)


def given(values):
    array = np.array(values)
    if array.dtype.kind == "f":
        return Input(lambda rng: array)
    return Input(lambda rng: array, array.dtype.name, requires_grad=False)


def frozen(data):
    return data._replace(requires_grad=False)


def master(data):
    """Stays float32 beside half inputs, as a norm's parameters do under AMP."""
    return data._replace(dtype="compute")


class Row(NamedTuple):
    op: str
    label: str
    function: Callable
    inputs: tuple[Input, ...]
    reference: Callable
    # What to compare once inf, NaN and huge numbers are put into the first input:
    # "all", "values" or None.
    poisoned: str | None
    rounds_once: bool
    # Whether PyTorch must run in the half dtype too, because it rounds an operand to it.
    in_own_dtype: bool = False

    @property
    def name(self):
        return f"{self.op}-{self.label}"


def row(op, label, function, *inputs, reference=None, poisoned=None, rounds_once=True):
    """`reference` is for where PyTorch lacks the op, or where we differ from it on purpose."""
    reference = reference or function
    return Row(op, label, function, inputs, reference, poisoned, rounds_once)


class Error(NamedTuple):
    op: str
    kind: type[Exception] | tuple[type[Exception], ...]
    text: str
    function: Callable
    inputs: tuple[Input, ...]

    @property
    def name(self):
        return f"{self.op}-{self.text}"


def error(op, kind, text, function, *inputs):
    return Error(op, kind, text, function, inputs)


def call(name, *args, **kwargs):
    """`m.name(*inputs, *args, **kwargs)`, or else the function of that name in nn.functional."""

    def function(m, *inputs):
        owner = m.nn.functional if hasattr(m.nn.functional, name) else m
        return getattr(owner, name)(*inputs, *args, **kwargs)

    return function
