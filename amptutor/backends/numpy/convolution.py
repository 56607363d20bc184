"""A convolution and its two gradients as matmuls over unfolded image patches."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from amptutor.formats.dtypes import HostArray
from amptutor.kernels.primitives import ConvolutionGeometry


def _windows(padded: HostArray, geometry: ConvolutionGeometry) -> HostArray:
    """A view with axes (group, batch, out row, out column, kernel row, kernel column, channel)."""
    batch, row, column, channel = padded.strides
    per_group = geometry.in_channels // geometry.groups
    return as_strided(
        padded,
        (geometry.groups, geometry.batch, *geometry.out_size, *geometry.kernel, per_group),
        (
            *(channel * per_group, batch),
            *(row * geometry.stride[0], column * geometry.stride[1]),
            *(row * geometry.dilation[0], column * geometry.dilation[1]),
            channel,
        ),
    )


def convolve(
    computes: str,
    geometry: ConvolutionGeometry,
    image: HostArray,
    weight: HostArray,
    result: HostArray,
) -> None:
    """Fills the flat array that `computes` names from the other two."""
    groups, (height, width), (top, left) = geometry.groups, geometry.in_size, geometry.padding
    image = image.reshape(geometry.batch, height, width, geometry.in_channels)
    weight = weight.reshape(groups, geometry.out_channels // groups, -1)
    result = result.reshape(-1, groups, geometry.out_channels // groups).transpose(1, 0, 2)
    padded_shape = (geometry.batch, height + 2 * top, width + 2 * left, geometry.in_channels)
    padded = np.zeros(padded_shape, image.dtype) if top or left or computes == "image" else image
    interior = padded[:, top : top + height, left : left + width]
    windows = _windows(padded, geometry)

    if computes == "image":
        patches = np.matmul(result, weight).reshape(windows.shape)
        # Windows overlap each other, but one position of the kernel never overlaps itself.
        for row, column in np.ndindex(geometry.kernel):
            windows[..., row, column, :] += patches[..., row, column, :]
        image[...] = interior
        return
    if padded is not image:
        interior[...] = image
    patches = windows.reshape(groups, result.shape[1], -1)
    if computes == "result":
        np.matmul(patches, weight.transpose(0, 2, 1), out=result)
    else:
        np.matmul(result.transpose(0, 2, 1), patches, out=weight)
