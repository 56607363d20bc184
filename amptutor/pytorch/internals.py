"""Every private name of PyTorch that amptutor uses. A release may drop any of them."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch


def _missing(path: str) -> RuntimeError:
    return RuntimeError(
        f"amptutor needs {path}, which PyTorch {torch.__version__} does not have. "
        'It is tested with 2.13: pip install "torch==2.13.*"'
    )


@functools.cache
def private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise _missing(f"{module}.{name}") from None


def member(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(f"{type(owner).__name__}.{name}") from None


def aten_op(name: str) -> Any:
    """Such as "_to_copy"."""
    return member(torch.ops.aten, name)


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


class DispatchMode(private("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
    """Its `__torch_dispatch__` sees each kernel call, after autocast and autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports the compiler, which takes seconds.


def tree_leaves(tree: Any) -> list[Any]:
    return list(private("torch.utils._pytree", "tree_leaves")(tree))


def tree_map(function: Any, tree: Any) -> Any:
    return private("torch.utils._pytree", "tree_map")(function, tree)


def without_function_modes() -> Any:
    return private("torch._C", "DisableTorchFunction")()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Ops in this block pass by every mode, and autocast and autograd too."""
    dispatch, autocast = (
        private("torch._C", name) for name in ("_DisableTorchDispatch", "_DisableAutocast")
    )
    with without_function_modes(), dispatch(), autocast(), torch.no_grad():
        yield


def without_cpu_autocast() -> Any:
    """Switches it off for the ops inside an op, as autocast's own kernels do."""
    key = private("torch._C", "DispatchKey").AutocastCPU
    keys = private("torch._C", "DispatchKeySet")(key)
    return private("torch._C", "_ExcludeDispatchKeyGuard")(keys)


def autocast_ops(key: str) -> list[str]:
    """The ops on the lists of "AutocastCPU" or "AutocastCUDA", such as "sum.dim_IntList"."""
    names = private("torch._C", "_dispatch_get_all_op_names")()
    is_listed = private("torch._C", "_dispatch_has_kernel_for_dispatch_key")
    aten = (name for name in names if name.startswith("aten::"))
    return [name.removeprefix("aten::") for name in aten if is_listed(name, key)]


def unregister(library: Any) -> None:
    member(library, "_destroy")()


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in member(op, "_schema").arguments)


@functools.cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """Batch norm's kernels update the running statistics, and their schemas do not say so."""
    return tuple(
        argument.name
        for argument in member(op, "_schema").arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var") and "backward" not in op.__name__)
    )


def next_sequence_number() -> int:
    """Autograd numbers its nodes in the order in which this thread makes them."""
    return int(private("torch._C._autograd", "_get_sequence_nr")())


def sequence_number(node: Any) -> int:
    return int(member(node, "_sequence_nr")())


def hooks_after_accumulation(parameter: Any) -> Any:
    """Their dict, or None."""
    return member(parameter, "_post_accumulate_grad_hooks")


def has_backward_hooks(owner: Any) -> bool:
    """Of a module or a parameter."""
    other = "_post_accumulate_grad_hooks" if torch.is_tensor(owner) else "_backward_pre_hooks"
    return bool(member(owner, "_backward_hooks") or member(owner, other))


def registries(module: Any) -> list[dict[str, Any]]:
    """Its own parameters, buffers and children, with those that are None."""
    return [member(module, name) for name in ("_parameters", "_buffers", "_modules")]


def is_persistent(module: Any, buffer: str) -> bool:
    return buffer not in member(module, "_non_persistent_buffers_set")


@contextlib.contextmanager
def without_value_checks() -> Iterator[None]:
    """Distributions read values only to raise errors, and nn.Transformer to choose a kernel."""

    def is_causal(mask: Any, is_causal: Any = None, size: Any = None) -> bool:
        return bool(is_causal)

    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (torch.distributions.Distribution, "_validate_args", False),
            (torch.nn.modules.transformer, "_detect_is_causal_mask", is_causal),
        ]:
            stack.callback(setattr, owner, name, member(owner, name))
            setattr(owner, name, value)
        yield


def uncompiled(module: Any) -> Any:
    """What `torch.compile` was given, or `module` itself."""
    return getattr(module, "_orig_mod", module)


class CompilableDispatchMode(private("torch.utils._python_dispatch", "TorchDispatchMode")):  # type: ignore[misc]
    """Under it `torch.compile` works as ever, and the mode sees the kernels that were not fused."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def never_compile(code: Any) -> None:
    """`torch.compile` starts no graph at this function, but may still trace through it."""
    private("torch._dynamo.eval_frame", "skip_code")(code)


def set_dispatch_mode(mode: Any, is_on: bool) -> None:
    """Puts `mode` under the user's own modes, or takes it away, wherever their blocks end."""
    count = private("torch._C", "_len_torch_dispatch_stack")
    pop = private("torch._C", "_pop_torch_dispatch_stack")
    others = [other for other in [pop(None) for _ in range(count())] if other is not mode]
    for each in [mode] * is_on + others[::-1]:
        private("torch._C", "_push_on_torch_dispatch_stack")(each)


def set_function_mode(mode: Any, is_on: bool) -> None:
    """The same for a `TorchFunctionMode`. The default device's mode insists on being lowest."""
    count = private("torch._C", "_len_torch_function_stack")
    pop = private("torch._C", "_pop_torch_function_stack")
    modes = [other for other in [pop() for _ in range(count())] if other is not mode][::-1]
    if is_on:
        device_mode = private("torch.utils._device", "DeviceContext")
        modes.insert(int(bool(modes) and isinstance(modes[0], device_mode)), mode)
    for each in modes:
        private("torch._C", "_push_on_torch_function_stack")(each)


def is_in_transform() -> bool:
    """Under `torch.func.vmap` or `grad`, tensors are wrappers that do not outlive the call."""
    return private("torch._C._functorch", "maybe_current_level")() is not None


def float32_norms(tensors: list[Any]) -> list[Any]:
    return list(private("torch", "_foreach_norm")(tensors, 2, dtype=torch.float32))


def found_inf(scaler: Any, optimizer: Any) -> list[Any]:
    """For each device, a tensor that is 1 if the scaler skips this optimizer's step."""
    return list(member(scaler, "_found_inf_per_device")(optimizer).values())


def loss_scale(scaler: Any) -> Any:
    """As a tensor: `get_scale()` would wait for the device."""
    return member(scaler, "_get_scale_async")()


def forward_without_accelerate(module: Any) -> Any:
    """Accelerate puts autocast around a model's `forward`, and keeps the original."""
    return vars(module).get("_original_forward")
