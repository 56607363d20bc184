"""DLPack: tensors go to another library and come back transposed, on that library's own stream."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import amptutor as flow
from amptutor.backends import get_backend
from amptutor.bench.race import has_pytorch
from amptutor.doctor import Check, CheckResult
from amptutor.formats.dtypes import HALVES, float32


def checks(device: str) -> Iterator[Check]:
    yield "DLPack with CuPy", partial(_with_cupy, device)
    yield "DLPack with PyTorch", partial(_with_pytorch, device)


def _round_trips(device: str, take: Callable[[flow.Tensor], Any]) -> str | None:
    values = np.arange(12.0).reshape(3, 4)
    for dtype in (*HALVES, float32):
        # The sum is still queued when the other side asks for it.
        back = flow.from_dlpack(take(flow.tensor(values, dtype=dtype, device=device) + 1).T)
        if (back.device, back.dtype) != (device, dtype):
            return f"{dtype} on {device} came back as {back.dtype} on {back.device}"
        if not np.array_equal(found := back.float().numpy(), values.T + 1):
            return f"{dtype} came back as {found.tolist()}, and not as {(values.T + 1).tolist()}"
    return None


def _with_cupy(device: str) -> str | None:
    import cupy

    with (
        cupy.cuda.Device(get_backend(device).dlpack_device()[1]),
        cupy.cuda.Stream(non_blocking=True),
    ):
        return _round_trips(device, cupy.from_dlpack)


def _with_pytorch(device: str) -> str | CheckResult | None:
    if not has_pytorch(device):
        return CheckResult("missing", "", "No PyTorch for this GPU is installed.")
    import torch

    with torch.cuda.stream(torch.cuda.Stream(device)):
        return _round_trips(device, torch.from_dlpack)
