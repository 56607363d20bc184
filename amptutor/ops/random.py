"""Counter-based randomness: each number is a hash of seed, step, op and position.

Nothing is drawn in sequence. So a float32 and a half run of a step share their dropout masks,
every back end makes the same ones, and the gradient recomputes the mask instead of keeping it.
"""

import math

from amptutor.formats.dtypes import DType, Shape, float32
from amptutor.ir.op import given_dtype, only_floating
from amptutor.kernels.lazy import Lazy, call, where
from amptutor.ops.registry import define
from amptutor.support.checks import check_number

# `seed` and `step` are int64 scalars, and `stream` numbers the random ops of one step.
KEY = ("seed", "step")
# A uniform number is capped here before it is rounded to a half format, or it could reach 1.
BELOW_ONE = 1 - 2.0**-8


def _bits(shape: Shape, seed: Lazy, step: Lazy, stream: int) -> Lazy:
    """Integers in [0, 2^63)."""
    key = call("hash", call("hash", seed, step), stream)
    return call("hash", key, seed.constant(0, shape=shape).positions())


def _uniform(shape: Shape, seed: Lazy, step: Lazy, stream: int) -> Lazy:
    """Multiples of 2^-24 in [0, 1)."""
    return (_bits(shape, seed, step, stream) // 2**39).to(float32) * 2.0**-24


def rounding_noise(shape: Shape, seed: Lazy, step: Lazy, stream: int) -> Lazy:
    """Uniform in [0, 1), without the integer division that makes `_uniform` slow."""
    return (_bits(shape, seed, step, stream).to(float32) * 2.0**-63).minimum(1 - 2.0**-24)


def drop(x: Lazy, seed: Lazy, step: Lazy, stream: int, p: float) -> Lazy:
    check_number("p", p, at_least=0, at_most=1)
    # A product, not a selection: an inf under a dropped element must still reach the scaler.
    kept = _uniform(x.shape, seed, step, stream) >= p
    return x * where(kept, x.constant(1 / (1 - p) if p < 1 else 0), 0)


@define(
    "dropout",
    op_class="gray",
    dtype=only_floating,
    never_cast=KEY,
    gradients={"x": lambda grad, seed, step, stream, p: drop(grad, seed, step, stream, p)},
)
def dropout(x: Lazy, seed: Lazy, step: Lazy, stream: int, p: float) -> Lazy:
    return drop(x, seed, step, stream, p)


@define("rand", dtype=given_dtype, never_cast=KEY)
def rand(seed: Lazy, step: Lazy, stream: int, shape: Shape, dtype: DType) -> Lazy:
    uniform = _uniform(shape, seed, step, stream)
    return uniform.minimum(BELOW_ONE) if dtype.is_half else uniform


@define("randn", dtype=given_dtype, never_cast=KEY)
def randn(seed: Lazy, step: Lazy, stream: int, shape: Shape, dtype: DType) -> Lazy:
    """By the Box-Muller transform."""
    radius = (-2 * (1 - _uniform(shape, seed, step, stream)).then("log")).then("sqrt")
    return radius * (2 * math.pi * _uniform(shape, seed, step, ~stream)).then("cos")


@define("randint", dtype=given_dtype, never_cast=KEY)
def randint(
    seed: Lazy, step: Lazy, stream: int, shape: Shape, dtype: DType, low: int, high: int
) -> Lazy:
    """A remainder, so a value's probability is off by less than 2^-63."""
    bits = _bits(shape, seed, step, stream)
    return bits - bits // (high - low) * (high - low) + low
