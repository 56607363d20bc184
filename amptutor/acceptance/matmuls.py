"""A small case for each variant of the GEMM that the lessons use.

The template is compiled anew for each dtype, tile size, layout and alignment of its operands, so
one variant may be wrong where the others are right.
"""

from collections.abc import Iterator

from amptutor.backends.cuda.comparison import Case, convolution_case, integers, products
from amptutor.formats.dtypes import HALVES, float32
from amptutor.kernels.primitives import ConvolutionGeometry

# Rows, inputs and outputs. Lines are aligned to 16 bytes, to 8, or not at all.
_LINEAR_LAYERS = [
    (33, 72, 40),
    (33, 72, 10),
    (33, 72, 12),
    (33, 9, 40),
    (33, 9, 7),
    (33, 72, 1),
    (33, 1, 1),
]
# Batch, input channels, filters, image size and stride. The last takes large tiles.
_CONVOLUTIONS = [(2, 1, 16, 8, 1), (2, 16, 32, 8, 2), (4, 72, 72, 64, 1)]


def variants() -> Iterator[Case]:
    for dtype in (*HALVES, float32):
        for rows, inputs, outputs in _LINEAR_LAYERS:
            arrays = integers(dtype, (rows, inputs), (outputs, inputs), (outputs,))
            yield Case(f"linear {inputs}-{outputs}, {dtype}", products, arrays)
        for outputs in (136, 10):  # Many matrices at once take large tiles, for little work.
            arrays = integers(dtype, (32, 136, 136), (32, outputs, 136), (outputs,))
            yield Case(f"32 x 136-{outputs}, {dtype}", products, arrays)
        for batch, channels, filters, size, stride in _CONVOLUTIONS:
            pairs = [(length, length) for length in (size, size // stride, 3, stride, 1, 1)]
            geometry = ConvolutionGeometry(batch, channels, filters, 1, *pairs)
            case = convolution_case(dtype, geometry)
            yield case._replace(name=f"conv {channels}-{filters}, {dtype}")
