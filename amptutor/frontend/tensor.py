"""The `Tensor`: a value with a shape and a dtype, either real or a tracer during a trace."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from amptutor.backends import get_backend
from amptutor.backends.base import Backend, DeviceArray
from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, HostArray, Scalar, Shape
from amptutor.frontend import backward, conversion, dispatch, tape, tracing
from amptutor.frontend.grad_mode import is_grad_enabled
from amptutor.frontend.methods import Methods
from amptutor.frontend.tensor_base import TensorBase, wrap
from amptutor.frontend.writes import write
from amptutor.ir.op import Call
from amptutor.ops import casts, views
from amptutor.support.errors import GraphError
from amptutor.support.source import locate, warn


class Tensor(TensorBase, Methods):
    """An immutable array with autograd. Make one with `amptutor.tensor`.

    Only parameters and buffers can be written to, with `copy_`.
    """

    __slots__ = ()
    # NumPy leaves `array + tensor` to us.
    __array_priority__ = 1000

    def __init__(self, *data: Any) -> None:
        """PyTorch's old way: float32 from an array or a list, or zeros from sizes."""
        if len(data) != 1 or isinstance(data[0], builtins.int):
            data = (np.zeros(data or 0),)
        (source,) = data
        if not isinstance(source, Tensor):
            source = conversion.upload(conversion.host_array(source), dtypes.float32)
        source._check_real()
        source._refuse_copy_in_build("Tensor(...)")
        source = source._snapshot()
        self._set_up(source._type, source._backend, source._array)

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def dtype(self) -> DType:
        """Inside `build` this is the dtype without AMP: coloring comes after tracing."""
        return self._type.dtype

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def ndim(self) -> builtins.int:
        return len(self._type.shape)

    def dim(self) -> builtins.int:
        return self.ndim

    def numel(self) -> builtins.int:
        return self._type.size

    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> builtins.bool:
        return self.dtype.is_floating_point

    def __len__(self) -> builtins.int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length. Read its value with .item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Autograd

    @property
    def requires_grad(self) -> builtins.bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: builtins.bool) -> None:
        if flag == self._requires_grad:
            return
        if flag and not self.dtype.is_floating_point:
            raise TypeError(
                f"Only floating-point tensors have gradients, and this is {self.dtype}."
            )
        if self._entry is not None:
            raise RuntimeError("Only a leaf's requires_grad can be changed. Use .detach().")
        if self._trace is not None and self._trace is tracing.current.trace:
            # A node of its own, so that the compiler knows which uses came after this line.
            name = dispatch.apply(views.detach, x=self)._name
            self._node = self._trace.nodes[name]._replace(requires_grad=builtins.bool(flag))
            self._trace.nodes[name] = self._node
        self._requires_grad = builtins.bool(flag)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> builtins.bool:
        return self._entry is None

    @property
    def grad(self) -> Tensor | None:
        """What eager `backward` calls have summed up. A graph's call leaves it alone."""
        if self._requires_grad:
            tracing.refuse_inside_build(
                ".grad was read",
                "The graph computes and applies gradients after build has run. To clip them, set "
                "clip_grad_max_norm in a parameter group; to watch them, register a tensor hook.",
            )
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and (not isinstance(value, Tensor) or value._type != self._type):
            got = value._type if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"grad must be None or a tensor of type {self._type}, but got {got}.")
        self._grad = None if value is None else value._snapshot()

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = False,
        create_graph: builtins.bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Adds this tensor's gradient to `.grad` of each leaf. Inside `build`, marks the loss.

        With `create_graph`, each `.grad` can be differentiated again, and the graph is retained.
        """
        seed = None if gradient is None else conversion.as_tensor(gradient)
        backward.backward(self, seed, retain_graph or create_graph, create_graph, inputs=inputs)

    def detach(self) -> Tensor:
        """The present value, cut off from autograd."""
        if tracing.current.trace is None:
            return self._snapshot()
        return dispatch.apply(views.detach, x=self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        self._refuse_write("assigning to .data")

    def _snapshot(self) -> Tensor:
        """The present value with no history, safe from later writes."""
        array = self._backend.copy(self._array) if self._is_state else self._array
        tensor = wrap(self._type, self._backend, array)
        tensor._node, tensor._trace = self._node, self._trace
        return tensor

    @property
    def _name(self) -> str:
        assert self._node is not None
        return self._node.name

    # Dtypes and devices

    def to(self, *targets: Any, device: object = None, dtype: DType | None = None) -> Tensor:
        """Takes a device, a dtype, both, or a tensor whose device and dtype to match."""
        device, dtype = conversion.device_and_dtype(targets, device, dtype)
        trace = tracing.current.trace
        # A graph runs on its parameters' device, and brings everything else there by itself.
        result = self._moved(device) if trace is None else self
        # Under AMP a traced float32 may turn out half, so the user's cast to float32 is kept.
        is_kept = trace is not None and trace.metadata is None and dtype is dtypes.float32
        if dtype is None or (dtype is self.dtype and not is_kept):
            return result
        return dispatch.apply(casts.cast, x=result, dtype=dtype)

    def _moved(self, device: object) -> Tensor:
        backend = self._backend if device is None else get_backend(device)
        if backend is self._backend:
            return self
        moved = wrap(self._type, backend, self._array_on(backend))
        if self._requires_grad and is_grad_enabled():
            call = Call(casts.transfer, ("x",), (self._type,), (("source", self.device),))
            tape.record(call, [self], moved)
        return moved

    def _array_on(self, backend: Backend) -> DeviceArray:
        if self._trace is not None:
            self._check_real()
        if backend is self._backend:
            return self._array
        return backend.upload(self._backend.download(self._array, self.dtype), self.dtype)

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def cuda(self) -> Tensor:
        return self.to("cuda")

    def half(self) -> Tensor:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Tensor:
        return self.to(dtypes.bfloat16)

    def float(self) -> Tensor:
        return self.to(dtypes.float32)

    def double(self) -> Tensor:
        return self.to(dtypes.float64)

    def int(self) -> Tensor:
        return self.to(dtypes.int32)

    def long(self) -> Tensor:
        return self.to(dtypes.int64)

    def bool(self) -> Tensor:
        return self.to(dtypes.boolean)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other.dtype)

    def contiguous(self) -> Tensor:
        """Returns this tensor: layout is the compiler's business."""
        return self

    def clone(self) -> Tensor:
        return self.reshape(self.shape)

    def new_full(self, size: Sequence[builtins.int], fill_value: Scalar) -> Tensor:
        return conversion.upload(np.broadcast_to(fill_value, size), self.dtype, self.device)

    def new_zeros(self, size: Sequence[builtins.int]) -> Tensor:
        return self.new_full(size, 0)

    def new_ones(self, size: Sequence[builtins.int]) -> Tensor:
        return self.new_full(size, 1)

    # Reading

    def _check_real(self) -> None:
        if self._trace is not None:
            raise GraphError(
                f"This tensor ({self._name}) was made while a graph was traced, and has no "
                f"values. Return it from build to get them.{locate()}"
            )

    def _refuse_copy_in_build(self, how: str) -> None:
        if self._is_state:
            fix = "The copy would never change. Use .detach(), which follows it."
            tracing.refuse_inside_build(f"{how} copied a parameter or a buffer", fix)

    def _read(self, how: str, fix: str = "Return the tensor from build instead.") -> HostArray:
        if self._trace is not None or self._is_state:
            tracing.refuse_inside_build(
                f"{how} was used",
                f"build runs once, to record ops, so its tensors have no values. {fix}",
            )
        self._check_real()
        return self._backend.download(self._array, self.dtype).reshape(self.shape)

    def _read_one(self, how: str, *fix: str) -> Any:
        array = self._read(how, *fix)
        if array.size != 1:
            raise ValueError(
                f"{how} needs one element, but this tensor has shape {self.shape}. "
                "Reduce it first, for example with .mean(), .any() or .all()."
            )
        return array.item()

    def numpy(self) -> HostArray:
        """A copy on the host, of the same dtype (`ml_dtypes.bfloat16` for bfloat16)."""
        return self._read(".numpy()")

    def item(self) -> Any:
        return self._read_one(".item()")

    def tolist(self) -> Any:
        return self._read(".tolist()").tolist()

    def __bool__(self) -> builtins.bool:
        fix = "Choose with amptutor.where(condition, a, b), or branch on a Python value."
        return builtins.bool(self._read_one("`if tensor:`", fix))

    def __float__(self) -> builtins.float:
        return builtins.float(self._read_one("float(tensor)"))

    def __int__(self) -> builtins.int:
        return builtins.int(self._read_one("int(tensor)"))

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("A tensor is always copied to NumPy. Leave out copy=False.")
        return np.asarray(self._read("A NumPy function"), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        self._check_real()
        self._refuse_copy_in_build("DLPack")
        return self._backend.export(self._array, self.shape, self.dtype, **options)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return self._backend.dlpack_device()

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        if self._trace is not None:
            return f"<traced tensor {self._name}: {self._type}>"
        values = self._backend.download(self._array, self.dtype).astype(self.dtype.compute.numpy)
        parts = [np.array2string(values.reshape(self.shape), separator=", ", prefix="tensor(")]
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.boolean):
            parts.append(f"dtype={self.dtype!r}")
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self._requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __deepcopy__(self, memo: dict[builtins.int, Any]) -> Self:
        self._refuse_copy_in_build("deepcopy")
        duplicate = type(self).__new__(type(self))
        duplicate._set_up(self._type, self._backend, self._snapshot()._array)
        duplicate._node, duplicate._trace, duplicate._is_state = (
            self._node,
            self._trace,
            self._is_state,
        )
        duplicate._requires_grad, duplicate._grad = (
            self._requires_grad,
            copy.deepcopy(self._grad, memo),
        )
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle`, as between processes: the values, with no history."""
        flags = (self._is_state, self._requires_grad and self.is_leaf)
        return conversion.rebuild, (type(self), self.numpy(), self.device, *flags)

    # Writing

    def copy_(self, source: Any) -> Self:
        """Overwrites a parameter or a buffer. A trainable one needs `no_grad`."""
        if not self._is_state:
            self._refuse_write("copy_")
        if self._requires_grad and is_grad_enabled():
            raise RuntimeError(
                f"copy_ on a trainable tensor needs `with amptutor.no_grad():`.{locate()}"
            )
        write([(self, conversion.as_tensor(source))])
        return self

    def _refuse_write(self, how: str) -> NoReturn:
        raise TypeError(
            f"Tensors are values, so {how} cannot change this one. Make a new one with "
            "amptutor.where, masked_fill or the op without its underscore. To change a parameter "
            f"or a buffer, call copy_ on it (not on its .data) under no_grad.{locate()}"
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse_write("assigning to an index")


def _rebinding(operator: str) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        # A buffer is a plain Tensor, and its module takes up the result of `self.count += 1`.
        is_frozen = type(self) is not Tensor and not self._requires_grad
        if self._is_state and (is_frozen or (self._requires_grad and not is_grad_enabled())):
            warn(
                "An augmented assignment such as `p -= step` only rebinds the name, and leaves the "
                "parameter as it was. Write p.copy_(p - step)."
            )
        return getattr(self, f"__{operator}__")(other)

    return method


def _refusing(name: str) -> Callable[..., NoReturn]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse_write(name)

    return method


TensorBase._with_methods = Tensor
for _operator in ("add", "sub", "mul", "truediv"):
    setattr(Tensor, f"__i{_operator}__", _rebinding(_operator))
for _op in (
    *("add", "sub", "mul", "div", "pow", "neg", "clamp", "round", "relu", "masked_fill"),
    *("scatter_add", "index_add", "fill", "zero", "uniform", "normal"),
):
    setattr(Tensor, f"{_op}_", _refusing(f"{_op}_"))
