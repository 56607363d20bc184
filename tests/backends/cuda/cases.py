"""Primitives to compare with NumPy, chosen to reach every branch of the planners and kernels.

QUICK runs in the default suite. Each kernel costs a compilation, so the rest is marked slow.
"""

import itertools
from functools import partial, reduce

import numpy as np

from amptutor.backends.cuda import comparison
from amptutor.backends.cuda.comparison import FLOATS, Case, integers, reals
from amptutor.formats.dtypes import (
    DType,
    bfloat16,
    boolean,
    float16,
    float32,
    float64,
    int32,
    int64,
)
from amptutor.kernels import contractions
from amptutor.kernels.lazy import call, where
from amptutor.kernels.primitives import ConvolutionGeometry


def views(x, y):
    """Packed, broadcast, strided and misaligned operands, in maps that take packs."""
    return [
        (x + y.narrow(0, 0, 1)).stored(dtype=x.storage),
        x * y.narrow(1, 3, 1) + x.positions(axis=1),
        x.narrow(1, 1, 40) - y.narrow(1, 8, 40),
        x.swap().narrow(1, 0, 40) * y.narrow(1, 0, 40),
        x.narrow(1, 0, 24, step=2) + y.narrow(1, 0, 24),
        x.narrow(0, 5, 1).narrow(1, 7, 1).reshape(shape=()) * 2,
    ]


def pastes(x):
    """The second and third pieces are maps that load from their own target."""
    pieces = [(lambda whole, start=start: whole.narrow(1, start, 48), x) for start in (0, 8, 3)]
    return [contractions.paste(shape=(48, 56), dtype=float32, pieces=pieces, fill=1, add=True)]


def ragged_lines(x, y):
    """Maps and reductions whose lines start at every distance from an aligned address."""
    length = x.shape[1] - 3
    pieces = [
        (lambda whole, n=n: whole.narrow(1, n, length), x.narrow(1, 3 - n, length)) for n in (0, 3)
    ]
    return [
        (x * y.narrow(1, 3, 1) + x.positions(axis=1)).stored(dtype=x.storage),
        where(y.narrow(0, 1, 1) < x, x.stored(dtype=boolean), False),
        x.narrow(1, 1, length // 2, step=2) + y.narrow(1, 2, length // 2),
        contractions.paste(shape=x.shape, dtype=x.storage.compute, pieces=pieces, fill=1, add=True),
        (x + 1).sum(axes=0),
        (x + 1).sum(axes=1),
        (x - 9).max(axes=1),
        y.sum(axes=1),  # A last pack overlaps the inf or NaN that the next row opens with.
        (x * y.narrow(0, 0, 1)).narrow(1, 2, length).sum(),
    ]


def ragged_case(dtype, *, shape=(9, 2057)):
    inputs = [integers(dtype, shape, shape)[1], with_holes(dtype, shape)]
    return Case(f"ragged {dtype} {shape}", ragged_lines, inputs)


def casts(x):
    return [x.stored(dtype=dtype) for dtype in DType if dtype is not x.storage]


def wrapping(x, y):
    return [x + y, x - y, x * y, -x, abs(x), x // y, x.sum(), x.max(), y.min()]


def extremes(dtype):
    limits = np.iinfo(dtype.numpy)
    values = np.array([limits.min, limits.max, -1, 0, 1, 7, -7], dtype=dtype.numpy)
    return [np.repeat(values, repeats=7), np.tile(values, reps=7)]


def whole_functions(x, y):
    return [call("power", x, y), x.then(function="floor"), x.then(function="is_finite")]


def many_operands(x):
    """More parameters than a launch can carry, in a map and in a reduction."""
    total = reduce(lambda total, i: total + x.narrow(0, i, 3), range(1, 280), x.narrow(0, 0, 3))
    return [total, total.sum(axes=1)]


def all_reductions(x, *, functions=("sum", "max", "min")):
    subsets = [s for n in range(1, x.ndim + 1) for s in itertools.combinations(range(x.ndim), n)]
    return [x.reduce(function, axes, keep=False) for function in functions for axes in subsets]


def with_holes(dtype, shape):
    """Integers, with an inf of each sign and a NaN, and a last row that is all -inf."""
    (x,) = integers(dtype, shape)
    x[1, 2], x[3, 2], x[4, 5], x[-1] = np.inf, -np.inf, np.nan, -np.inf
    return x


def matmul_case(dtype, batch, rows, columns, depth, *, layout="NT", start=0, bias=True):
    """In `layout`, T marks an operand that is stored transposed. `start` misaligns both."""

    def function(left, right, bias_values):
        left, right = (x.narrow(2, start, x.shape[2] - start) for x in (left, right))
        left = left.swap() if layout[0] == "T" else left
        right = right.swap() if layout[1] == "T" else right
        added = bias_values.narrow(0, 1, columns, step=1 + start) if bias else None
        return [contractions.matmul(left, right, bias=added, rounded=r) for r in (True, False)]

    left = (rows, depth)[:: -1 if layout[0] == "T" else 1]
    right = (depth, columns)[:: -1 if layout[1] == "T" else 1]
    shapes = [(batch, lines, length + start) for lines, length in (left, right)]
    inputs = integers(dtype, *shapes, ((1 + start) * columns + 1,))
    return Case(
        f"matmul {dtype} {batch}x{rows}x{columns}x{depth} {layout}+{start}", function, inputs
    )


def matmul_with_holes(dtype):
    inputs = [with_holes(dtype, shape=(19, 37)), *integers(dtype, (21, 37))]
    return Case(f"matmul {dtype} inf", lambda a, b: [contractions.matmul(a, b.swap())], inputs)


def convolution_case(
    dtype, *, batch=2, channels, groups=1, size, kernel, stride=(1, 1), padding=(0, 0),
    dilation=(1, 1),
):  # fmt: skip
    out_size = tuple(
        (size[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        for i in range(2)
    )
    geometry = ConvolutionGeometry(
        batch, *channels, groups, size, out_size, kernel, stride, padding, dilation
    )
    name = f"convolution {dtype} {channels}/{groups} {size} {kernel} {stride} {padding} {dilation}"
    return comparison.convolution_case(dtype, geometry)._replace(name=name)


def scatter_case(dtype, shape, index_shape, *, length, make=integers):
    inputs = make(dtype, shape) + integers(int64, index_shape, low=0, high=length)
    function = partial(comparison.scatter, axis=1, length=length)
    return Case(f"scatter {dtype} {shape} {index_shape} {length}", function, inputs)


def _quick():
    yield Case("arithmetic", comparison.exact_functions, reals(float32, (33, 40), (40,)))
    yield Case("functions", comparison.approximate_functions, reals(float32, (99,), (99,)), 2e-6)
    yield Case("views", views, reals(float16, (48, 48), (48, 48)))
    yield Case("pastes", pastes, reals(float32, (48, 48)))
    yield Case("casts with a tail", casts, reals(float32, (65541,)))
    yield ragged_case(float16)
    yield Case("wrapping", wrapping, extremes(int32))
    yield Case("hashes", comparison.integer_functions, integers(int64, (5, 7), (5, 7)))
    for shape in [(6, 7), (77, 131), (300, 264), (6, 40000), (9000, 8)]:
        yield Case(f"reductions {shape}", comparison.reductions, integers(float16, shape))
        yield Case(f"reductions {shape} inf", comparison.reductions, [with_holes(float16, shape)])
    for sizes in [(1, 1, 1, 1), (3, 65, 67, 33), (1, 5, 3, 1031)]:
        yield matmul_case(float16, *sizes)
        yield matmul_case(float32, *sizes)
    yield matmul_with_holes(float16)
    yield matmul_case(float16, 2, 72, 88, 104, layout="TN")
    yield matmul_case(bfloat16, 2, 70, 72, 104, layout="NN")
    yield convolution_case(
        float16, channels=(16, 48), groups=2, size=(9, 10), kernel=(3, 2), stride=(2, 1),
        padding=(1, 0), dilation=(1, 2),
    )  # fmt: skip
    yield convolution_case(float16, channels=(3, 8), size=(7, 6), kernel=(3, 3), padding=(1, 1))
    # Rounding depends on the order, so these show that it is the CPU's.
    yield scatter_case(float32, (3, 200, 5), (3, 200, 5), length=7, make=reals)
    yield scatter_case(float32, (1, 60, 40), (1, 60, 1), length=5000, make=reals)
    yield scatter_case(int64, (1, 10000, 1), (1, 10000, 1), length=41)


def _convolutions(dtype):
    case = partial(convolution_case, dtype)
    yield case(channels=(3, 10), size=(17, 19), kernel=(7, 7), stride=(2, 2), padding=(3, 3))
    yield case(channels=(6, 6), groups=6, size=(8, 7), kernel=(3, 3), padding=(1, 1))
    yield case(channels=(5, 7), size=(11, 9), kernel=(2, 3), stride=(3, 4), padding=(3, 5))
    yield case(channels=(9, 6), groups=3, size=(12, 13), kernel=(3, 2), dilation=(4, 3))
    yield case(channels=(1, 1), batch=1, size=(1, 1), kernel=(3, 3), padding=(1, 1))
    yield case(channels=(72, 80), batch=5, size=(12, 11), kernel=(3, 3), padding=(1, 1))
    yield case(channels=(16, 24), size=(9, 9), kernel=(1, 1), stride=(2, 2))
    yield case(channels=(16, 48), groups=2, size=(6, 7), kernel=(1, 1))
    yield case(channels=(8, 16), size=(13, 8), kernel=(4, 3), stride=(2, 3), dilation=(2, 2))


def _slow():
    yield from comparison.one_of_each()
    yield Case("many operands", many_operands, integers(float32, (282, 4)))
    yield Case("wrapping int64", wrapping, extremes(int64))
    yield Case("whole functions", whole_functions, integers(int64, (50,), (50,), low=1, high=9))
    for dtype in DType:
        make = reals if dtype.is_floating_point else integers
        yield Case(f"casts from {dtype}", casts, make(dtype, (1032,)))
    for dtype, shape in [(float32, (5, 24, 200)), (bfloat16, (33, 7, 9)), (int32, (3, 2, 4, 50))]:
        yield Case(f"all reductions {dtype}", all_reductions, integers(dtype, shape))
    yield Case("all reductions inf", all_reductions, [with_holes(float64, shape=(700, 36))])
    any_and_all = partial(all_reductions, functions=("max", "min"))
    yield Case("any and all", any_and_all, integers(boolean, (4, 2048)))
    # These split their rows, and then their columns, over several blocks.
    for shape in [(6, 70001), (300, 2054)]:
        yield ragged_case(float16, shape=shape)
    for dtype in (float32, float64):
        yield ragged_case(dtype)
    for dtype in FLOATS:
        yield Case(f"views {dtype}", views, reals(dtype, (48, 48), (48, 48)))
        yield matmul_with_holes(dtype)
        for layout in ("NN", "NT", "TN", "TT") if dtype in (float16, float32) else ("TN",):
            for sizes in [(2, 72, 136, 40), (2, 63, 65, 31), (1, 1, 9, 17), (3, 9, 1, 1)]:
                yield matmul_case(dtype, *sizes, layout=layout)
            yield matmul_case(dtype, 2, 23, 15, 39, layout=layout, start=1)
            yield matmul_case(dtype, 2, 8, 16, 1600, layout=layout, bias=False)
        yield scatter_case(dtype, (70, 1, 1), (70, 1, 1), length=10)
        yield scatter_case(dtype, (2, 4500, 3), (1, 4500, 1), length=3)
    for dtype in (float16, float32):
        yield from _convolutions(dtype)
    for dtype in (float16, bfloat16, float32):  # These take the large tile.
        yield matmul_case(dtype, 33, 136, 200, 40, layout="NT")
        yield matmul_case(dtype, 33, 136, 200, 40, layout="TN")
        yield matmul_case(dtype, 33, 137, 201, 41, layout="NN")
        yield convolution_case(
            dtype, batch=4, channels=(72, 72), size=(64, 65), kernel=(2, 2), padding=(1, 0)
        )


QUICK = list(_quick())
SLOW = list(_slow())
