"""Runs primitives on a GPU and in NumPy, and says where they differ.

`amptutor doctor` does that on the user's GPU, and the tests do it with many more cases. Sums are
taken over small integers: those are exact in any order, so no tolerance can hide an error.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from amptutor.backends import CPU
from amptutor.backends.base import Backend
from amptutor.formats import dtypes
from amptutor.formats.dtypes import (
    HALVES,
    DType,
    HostArray,
    Shape,
    bfloat16,
    float16,
    float32,
    float64,
)
from amptutor.kernels import contractions
from amptutor.kernels.kernel_list import KernelList
from amptutor.kernels.lazy import Lazy, call, where
from amptutor.kernels.primitives import Buffer, ConvolutionGeometry, LaunchPlan

FLOATS = (*HALVES, float32, float64)
_ROUNDED_CORRECTLY = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_APPROXIMATE = ("exp", "expm1", "log", "log1p", "tanh", "erfc", "sin", "cos")


class Case(NamedTuple):
    name: str
    function: Callable[..., Sequence[Lazy]]
    inputs: Sequence[HostArray]
    tolerance: float = 0.0  # relative

    def launch_plan(self) -> LaunchPlan:
        kernels = KernelList()
        buffers = tuple(Buffer(x.size, dtypes.from_numpy(x.dtype)) for x in self.inputs)
        values = [Lazy.load(kernels, x.shape, b) for x, b in zip(self.inputs, buffers, strict=True)]
        outputs = tuple(result.dense() for result in self.function(*values))
        return LaunchPlan(buffers, (), kernels.needed_for(outputs), outputs)

    def run(self, backend: Backend) -> list[HostArray]:
        launch_plan = self.launch_plan()
        inputs = [backend.upload(x, dtypes.from_numpy(x.dtype)) for x in self.inputs]
        outputs = zip(backend.run(launch_plan, inputs), launch_plan.outputs, strict=True)
        return [backend.download(array, buffer.dtype) for array, buffer in outputs]

    def difference(self, backend: Backend) -> str | None:
        """The first place where `backend` disagrees with NumPy. Inf and NaN must match exactly."""
        for number, results in enumerate(zip(self.run(backend), self.run(CPU), strict=True)):
            found, expected = results
            if dtypes.from_numpy(found.dtype).is_floating_point:
                with np.errstate(all="ignore"):
                    found, expected = found.astype(np.float64), expected.astype(np.float64)
                    agrees = np.isclose(found, expected, self.tolerance, 0, equal_nan=True)
            else:
                agrees = found == expected
            if not agrees.all():
                first = np.argmin(agrees)
                return (
                    f"{np.sum(~agrees)} of {agrees.size} elements of result {number} differ; "
                    f"element {first} is {found[first]}, but NumPy gives {expected[first]}"
                )
        return None


def integers(dtype: DType, *shapes: Shape, low: int = -3, high: int = 4) -> list[HostArray]:
    generator = np.random.default_rng(0)
    return [np.array(generator.integers(low, high, shape), dtype.numpy) for shape in shapes]


def reals(dtype: DType, *shapes: Shape) -> list[HostArray]:
    """Random numbers, among them zeros, infinities, NaN and the edges of float16's range."""
    generator = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504.0, 65520.0, -1e-7, 1.0]
    arrays = [generator.normal(size=shape) * 2 for shape in shapes]
    for array in arrays:
        chosen = generator.random(array.shape) < 0.2
        array[chosen] = generator.choice(special, chosen.sum())
    with np.errstate(over="ignore"):
        return [array.astype(dtype.numpy) for array in arrays]


def exact_functions(x: Lazy, y: Lazy) -> list[Lazy]:
    finite = x.then("is_finite")
    return [
        *(call(function, x, y).stored(x.storage) for function in _ROUNDED_CORRECTLY),
        *(call(function, x, y) for function in _COMPARISONS),
        (x * y + x).stored(x.storage),  # A fused multiply-add would round otherwise.
        where((finite & (x < 1)) | ~(y < 0), -x.then("floor"), abs(y).then("sqrt")),
        where(finite & x.differs(0), x, 1).then("exponent"),
        x.to(float16) + y.to(bfloat16),
    ]


def approximate_functions(x: Lazy, y: Lazy) -> list[Lazy]:
    # Between these, a result would be subnormal, which a GPU flushes to zero.
    x = where(abs(x) < 8, x, x * 1e6)
    return [*(x.then(function) for function in _APPROXIMATE), call("power", abs(y), 1.7)]


def integer_functions(x: Lazy, y: Lazy) -> list[Lazy]:
    bits = call("hash", x.to(dtypes.int64), x.positions())
    return [x * y - abs(x), x // y, bits, x.take(bits - bits // x.size * x.size), x.to(float32)]


def subnormals_case() -> Case:
    """They must reach float64 unflushed, where a tensor's statistics count them."""
    values = np.array([0.0, 1e-45, -1e-40, 1.1e-38, -1.2e-38, 1.0, np.inf, np.nan], np.float32)
    inputs = [values, values.astype(bfloat16.numpy)]
    return Case("subnormals", lambda *arrays: [x.to(float64) for x in arrays], inputs)


def reductions(x: Lazy) -> list[Lazy]:
    return [x.sum(0), x.sum(1), x.sum(), x.max(0).stored(x.storage), x.min(1), (x > 2).max()]


def products(left: Lazy, right: Lazy, bias: Lazy) -> list[Lazy]:
    """A linear layer and its two gradients."""
    result = contractions.matmul(left, right.swap(), bias=bias)
    gradient = result.maximum(-2).minimum(2).stored(left.storage)
    return [
        result,
        contractions.matmul(gradient, right),
        contractions.matmul(gradient.swap(), left, rounded=False),
    ]


def convolution_case(dtype: DType, geometry: ConvolutionGeometry) -> Case:
    def function(image: Lazy, weight: Lazy, gradient: Lazy, bias: Lazy) -> list[Lazy]:
        image, weight, gradient = (x.permute(0, 3, 1, 2) for x in (image, weight, gradient))
        passes: dict[Literal["result", "image", "weight"], dict[str, Lazy]] = {
            "result": {"image": image, "weight": weight, "bias": bias},
            "image": {"weight": weight, "result": gradient},
            "weight": {"image": image, "result": gradient},
        }
        results = (contractions.convolution(name, geometry, **passes[name]) for name in passes)
        return [result.permute(0, 2, 3, 1) for result in results]

    shapes = [
        (geometry.batch, *geometry.in_size, geometry.in_channels),
        (geometry.out_channels, *geometry.kernel, geometry.in_channels // geometry.groups),
        (geometry.batch, *geometry.out_size, geometry.out_channels),
        (geometry.out_channels,),
    ]
    return Case(f"convolutions in {dtype}", function, integers(dtype, *shapes))


def scatter(source: Lazy, index: Lazy, *, axis: int, length: int) -> list[Lazy]:
    return [contractions.scatter_add(source, index, axis, length)]


def one_of_each() -> Iterator[Case]:
    """Every kind of kernel in every floating dtype, and every scalar function."""
    geometry = ConvolutionGeometry(2, 16, 48, 2, (9, 10), (5, 8), (3, 2), (2, 1), (1, 0), (1, 2))
    for dtype in FLOATS:
        yield Case(f"arithmetic in {dtype}", exact_functions, reals(dtype, (33, 40), (40,)))
        yield Case(f"reductions in {dtype}", reductions, integers(dtype, (300, 264)))
        yield Case(f"products in {dtype}", products, integers(dtype, (70, 520), (43, 520), (43,)))
        yield convolution_case(dtype, geometry)
        yield Case(
            f"scatter-add in {dtype}",
            partial(scatter, axis=0, length=11),
            integers(dtype, (50, 9)) + integers(dtypes.int64, (50, 1), low=0, high=11),
        )
    for dtype, tolerance in ((float32, 2e-6), (float64, 1e-14)):
        inputs = reals(dtype, (7, 41), (7, 41))
        yield Case(f"functions in {dtype}", approximate_functions, inputs, tolerance)
    for dtype in (dtypes.int32, dtypes.int64):
        inputs = integers(dtype, (7, 41), (7, 41), low=-9, high=10)
        yield Case(f"arithmetic in {dtype}", integer_functions, inputs)
    yield subnormals_case()
    large = integers(float16, (1536, 128), (1408, 128), (1408,))
    yield Case("large products in float16", products, large)
