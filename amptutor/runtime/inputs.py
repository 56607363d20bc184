"""Sorts a call's arguments into data, which may change freely, and what a trace depends on."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amptutor.backends.base import Backend, DeviceArray
from amptutor.formats.dtypes import HostArray, TensorType
from amptutor.frontend import Tensor, conversion
from amptutor.support.dict_subclasses import AttributeKey, Opaque
from amptutor.support.pytree import TreeSpec, flatten
from amptutor.support.source import locate


class Signature(NamedTuple):
    spec: TreeSpec
    types: tuple[TensorType, ...]


def _is_numeric(values: Any) -> bool:
    """Judged by the first element. A list of file names is no tensor."""
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if isinstance(values, np.ndarray | np.generic):
        return values.dtype.kind not in "OSUM"
    return isinstance(values, numbers.Number | list | tuple) or hasattr(type(values), "__array__")


def _as_data(value: Any) -> Tensor | HostArray | None:
    if isinstance(value, (np.ndarray, Tensor)):
        return value
    if isinstance(value, tuple | dict):
        return None
    if isinstance(value, np.generic) and not isinstance(value, str):
        return np.asarray(value)
    if isinstance(value, list):
        is_container = any(isinstance(v, dict) or hasattr(v, "requires_grad") for v in value)
        # Stacked, the labels of a pair [x, y] would become floats.
        is_ragged = len({(v.shape, v.dtype.kind) for v in value if isinstance(v, np.ndarray)}) > 1
        return (
            None
            if is_container or is_ragged or not _is_numeric(value)
            else conversion.host_array(value)
        )
    if conversion.is_foreign(value):
        return conversion.from_dlpack(value)
    return (
        conversion.host_array(value)
        if hasattr(type(value), "__array__") and not isinstance(value, str)
        else None
    )


def with_text_as_lists(key: object, value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSUM" else value


def _for_one_trace(key: object, value: Any) -> Any:
    """What a dict's subclass holds beside its items need not be fit for a signature."""
    value = with_text_as_lists(key, value)
    is_data = isinstance(value, np.ndarray | Tensor) or conversion.is_foreign(value)
    return Opaque(value) if type(key) is AttributeKey and not is_data else value


def read_arguments(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    as_field: Callable[[Any, Any], Any] = _for_one_trace,
) -> tuple[Signature, list[Tensor | HostArray]]:
    data: list[Tensor | HostArray] = []
    positional = tuple([flatten(value, _as_data, data, as_field) for value in args])
    by_keyword = tuple([flatten(value, _as_data, data, as_field) for value in kwargs.values()])
    spec = (tuple, None, ((tuple, None, positional), (dict, tuple(kwargs), by_keyword)))
    types = [
        v._type if isinstance(v, Tensor) else TensorType(v.shape, conversion.input_dtype(v))
        for v in data
    ]
    return Signature(spec, tuple(types)), data


def check_signature(signature: Signature) -> None:
    for kind in signature.types:
        if kind.shape[:1] == (0,):
            raise ValueError(
                f"The batch is empty: an input has shape {kind.shape}. "
                f"Pass at least one example, and check where the batch was sliced.{locate()}"
            )


def arrays_for(backend: Backend, data: list[Tensor | HostArray]) -> list[DeviceArray | HostArray]:
    """A tensor from another device goes by way of the host."""

    def array_of(tensor: Tensor) -> DeviceArray | HostArray:
        return tensor._array_on(backend) if tensor._backend is backend else tensor.numpy()

    return [array_of(value) if isinstance(value, Tensor) else value for value in data]
