"""`Module`: a tree of layers that owns parameters and buffers, as in PyTorch."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType
from amptutor.frontend import Tensor, conversion, creation, state, tracing
from amptutor.frontend.state import Parameter
from amptutor.frontend.writes import Writes
from amptutor.ir import regions
from amptutor.support.checks import check_flag
from amptutor.support.errors import CheckpointError, GraphError


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _is_array(value: object) -> bool:
    """Whether a module converts this argument, as it does a batch from PyTorch's DataLoader."""
    return isinstance(value, np.ndarray) or conversion.is_foreign(value)


def _check_fits(name: str, buffer: Tensor, value: Tensor) -> None:
    """Eager code replaces a buffer by a value of another type. A graph has bound its memory."""
    is_truncated = not buffer.is_floating_point() and (
        value.is_floating_point()
        or (buffer.dtype is dtypes.boolean and value.dtype != buffer.dtype)
    )
    if is_truncated or value.shape != buffer.shape:
        tracing.refuse_inside_build(
            f"The buffer {name} ({buffer._type}) was assigned a {value._type}",
            "In a graph a buffer keeps its shape and dtype. Register it with those of this value.",
        )


class Module:
    """Subclass it, assign layers and parameters in `__init__`, and write `forward`.

    Children, parameters and buffers are ordinary attributes, found in order of assignment.
    """

    training: bool
    _buffers: dict[str, bool]  # whether each is part of the state dict

    def __init__(self) -> None:
        self.__dict__.update(_buffers={}, training=True)

    def _check_initialized(self) -> None:
        if "_buffers" not in self.__dict__:
            raise GraphError(
                f"{type(self).__name__}.__init__ must call super().__init__() before anything else."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module | Parameter):
            self._check_initialized()
        old = self.__dict__.get(name)
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            if isinstance(old, Parameter):
                raise TypeError(
                    f"{name} is a parameter, and a plain tensor would not be trained. Assign "
                    f"nn.Parameter(...), or call {name}.copy_(...) under no_grad."
                )
            if name in self.__dict__.get("_buffers", ()):
                # So `self.count += 1` works, eagerly and in a graph.
                if old is not None and (tracing.current.trace or old._type == value._type):
                    _check_fits(name, old, value)
                    state.write([(old, value)])
                    return
                value = state.make_state(value._snapshot())
            tracing.refuse_carrying_over(name, old, value)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._buffers.pop(name, None)

    def _guarded_attributes(self) -> dict[str, Any]:
        return vars(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_initialized()
        if any(map(_is_array, args)):
            device = next((tensor.device for tensor in self.parameters()), None)
            args = tuple(conversion.as_tensor(a, device) if _is_array(a) else a for a in args)
        trace = tracing.current.trace
        if trace is None:
            scope = regions.current.recipe
            return scope.run_module(self, args, kwargs) if scope else self.forward(*args, **kwargs)
        # One made on the fly, such as nn.ReLU()(x), counts as a part of its caller.
        trace.modules[id(self)] = self
        with trace.inside(trace.module_paths.get(id(self), trace.module)):
            return self.forward(*args, **kwargs)

    # The tree

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            fix = conversion.pytorch_hint(module)
            if isinstance(module, type | list | tuple):
                fix = " Pass instances, one by one: nn.Sequential(nn.ReLU(), *layers)."
            raise TypeError(
                f"Child {name!r} must be an nn.Module, but got {type(module).__name__}.{fix}"
            )
        self._check_name(name)
        setattr(self, name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"{name} must be an nn.Parameter, but got {type(param).__name__}.")
        self._check_name(name)
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. It holds a copy of `tensor`."""
        self._check_name(name)
        self._buffers[name] = persistent
        self.__dict__[name] = None
        setattr(self, name, None if tensor is None else Tensor(conversion.as_tensor(tensor)))

    def _check_name(self, name: str) -> None:
        self._check_initialized()
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ValueError(f"A name must be text with no dot, and no method's, but got {name!r}.")

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, v) for name, v in list(self.__dict__.items()) if isinstance(v, Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        self._check_initialized()
        seen: set[int] = set()
        stack: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while stack:
            path, module, ancestors = stack.pop()
            if id(module) in (seen if remove_duplicate else ancestors):
                continue
            seen.add(id(module))
            yield path, module
            children = reversed(list(module.named_children()))
            stack += [(_join(path, n), child, (*ancestors, id(module))) for n, child in children]

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        modules = dict(self.named_modules(remove_duplicate=False))
        if target not in modules:
            raise AttributeError(f"{type(self).__name__} has no module {target!r}.")
        return modules[target]

    def _own_parameters(self) -> list[tuple[str, Any]]:
        return [(name, v) for name, v in self.__dict__.items() if isinstance(v, Parameter)]

    def _own_buffers(self) -> list[tuple[str, Any]]:
        return [(name, v) for name in self._buffers if (v := self.__dict__[name]) is not None]

    def _named(
        self, own: Callable[[Module], list[tuple[str, Any]]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, Any]]:
        seen: set[int] = set()
        for path, module in self.named_modules(prefix) if recurse else [(prefix, self)]:
            for name, tensor in own(module):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Tied weights appear once, under their first name."""
        return self._named(Module._own_parameters, prefix, recurse)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._named(Module._own_buffers, prefix, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module in the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes, devices and dtypes

    def train(self, mode: bool = True) -> Self:
        self.training = check_flag("mode", mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            is_kept = not set_to_none and parameter.grad is not None
            parameter.grad = creation.zeros_like(parameter) if is_kept else None

    def to(self, *targets: Any, device: object = None, dtype: DType | None = None) -> Self:
        """Moves parameters and buffers, in place, and converts the floating ones."""
        tracing.refuse_inside_build("A module was moved", "Call .to() before calling the graph.")
        device, dtype = conversion.device_and_dtype(targets, device, dtype)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"A module can only be converted to a floating dtype, not to {dtype}.")
        for tensor in (*self.parameters(), *self.buffers()):
            state.relocate(tensor, device, dtype if tensor.dtype.is_floating_point else None)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    # Saving and loading

    def _state(self) -> dict[str, Tensor]:
        return {
            _join(path, name): tensor
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in (*module._own_parameters(), *module._own_buffers())
            if module._buffers.get(name, True)
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers: later training does not change them."""
        tracing.refuse_inside_build(
            "state_dict was called", "Its copies would never change. Use the parameters themselves."
        )
        return {name: tensor._snapshot() for name, tensor in self._state().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Loads everything, or raises `CheckpointError` and changes nothing."""
        tracing.refuse_inside_build("load_state_dict was called", "Load between calls.")
        writes, keys = self._loading(state_dict, strict)
        state.write(writes)
        return keys

    def _loading(self, saved: Mapping[str, Any], strict: bool) -> tuple[Writes, IncompatibleKeys]:
        state.check_state_dict(saved)
        own = self._state()
        keys = IncompatibleKeys(
            [name for name in own if name not in saved], [name for name in saved if name not in own]
        )
        if strict and (keys.missing_keys or keys.unexpected_keys):
            nested = [name for name in keys.unexpected_keys if isinstance(saved[name], Mapping)]
            fix = (
                f"It holds other state dicts: pass the model's, as state[{nested[0]!r}]."
                if nested
                else "Build the model as it was saved, or give the module's load_state_dict "
                "strict=False to load what fits."
            )
            raise CheckpointError(
                f"The saved state does not fit this {type(self).__name__}. "
                f"{state.describe_keys(*keys)} {fix}"
            )
        return [state.restoring(own[n], saved[n], n) for n in own if n in saved], keys

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        return describe_tree(type(self).__name__, self.extra_repr(), dict(self.named_children()))


def describe_tree(title: str, details: str, children: Mapping[str, object]) -> str:
    if not children:
        return f"{title}({details})"
    lines = [details] * bool(details) + [f"({name}): {child}" for name, child in children.items()]
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{title}(\n{body}\n)"


def empty_parameter(*shape: int, device: object = None, dtype: DType | None = None) -> Parameter:
    return Parameter(creation.zeros(shape, device=device, dtype=dtype))
