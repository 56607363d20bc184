"""Brings numbers to the host. From a GPU it does so without making the host wait."""

import math
from collections.abc import Sequence
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_plain(value: Any) -> bool:
    """A dense tensor whose values are here: no subclass, and nothing sharded or sparse."""
    return type(value) in _PLAIN and value.layout is torch.strided and not value.is_nested


def is_asynchronous(device: Any) -> bool:
    return bool(device.type == "cuda")


def held(scalar: Any) -> Any:
    """A tensor's value as it is now: a number if that costs no wait, and otherwise a copy."""
    if not isinstance(scalar, torch.Tensor):
        return scalar
    return scalar.detach().reshape(()).clone() if is_asynchronous(scalar.device) else scalar.item()


def record_event(device: Any) -> Any:
    return torch.cuda.current_stream(device).record_event()


def gather(scalars: Sequence[Any]) -> Any:
    """One float32 vector from tensors of one element, on the accelerator if any is there."""
    scalars = [s if isinstance(s, torch.Tensor) else torch.tensor(s) for s in scalars]
    device = next((s.device for s in scalars if s.device.type != "cpu"), scalars[0].device)
    return torch.stack([s.to(device, torch.float32, non_blocking=True) for s in scalars])


class ScalarReadback:
    """Named values, each a number or a tensor with no dimensions."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self._names = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        self._event = None
        if self._names:
            self._start(gather([values[name] for name in self._names]))

    def _start(self, vector: Any) -> None:
        if not is_asynchronous(vector.device):
            self._vector = vector
            return
        self._vector = vector.to("cpu", non_blocking=True)  # into pinned memory
        self._event = record_event(vector.device)

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def read(self) -> dict[Any, float]:
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        if not self._names:
            return self._values
        return self._values | dict(zip(self._names, self._vector.tolist(), strict=True))


def is_finite(tensor: Any) -> bool:
    """This waits for the device."""
    return not tensor.numel() or all(math.isfinite(end) for end in torch.aminmax(tensor.detach()))
