"""A tensor's fields, without its methods.

The methods call `dispatch`, which makes tensors. It makes them here, and so does not import them.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, ClassVar, TypeGuard

from amptutor.backends.base import Backend, DeviceArray
from amptutor.formats.dtypes import TensorType
from amptutor.ir.program import Node

if TYPE_CHECKING:
    from amptutor.frontend import tape, tracing
    from amptutor.frontend.tensor import Tensor


class TensorBase:
    __slots__ = (
        *("_type", "_backend", "_array", "_is_state", "_edit", "_node", "_trace"),
        *("_requires_grad", "_entry", "_cast_entry", "_grad", "__weakref__"),
    )
    _with_methods: ClassVar[type[Tensor]]

    def _set_up(self, kind: TensorType, backend: Backend, array: DeviceArray) -> None:
        self._type = kind
        self._backend = backend
        self._array = array
        self._is_state = False
        self._edit = 0  # `writes.edits` when this rank alone last wrote it
        self._node: Node | None = None
        self._trace: tracing.Trace | None = None
        self._requires_grad = False
        self._entry: tape.Entry | None = None
        self._cast_entry: weakref.ref[tape.OpEntry] | None = None
        self._grad: Tensor | None = None


def wrap(kind: TensorType, backend: Backend, array: DeviceArray) -> Tensor:
    tensor = object.__new__(TensorBase._with_methods)
    tensor._set_up(kind, backend, array)
    return tensor


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, TensorBase)
