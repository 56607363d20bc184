"""CPU autocast with CUDA's lists.

The two devices have other lists: on a CPU, `exp`, `softmax`, `sum` and `layer_norm` stay in half.
While a block is open, kernels of ours stand in for those of the dispatch key `AutocastCPU`.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from amptutor.pytorch import internals
from amptutor.pytorch.autocast_lists import CUDA_RULES, RECURRENT, ROUNDED, Rule

HALVES = (torch.float16, torch.bfloat16)
_REFUSAL = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, and "
    "CUDA's autocast refuses them. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
)


class _Thread(threading.local):
    follows_cuda = False
    weight_casts: dict[tuple[int, Any, bool], tuple[Any, Any]] | None = None


_thread = _Thread()


def follows_cuda() -> bool:
    """Whether this thread is in a `cuda_autocast` block."""
    return _thread.follows_cuda


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.is_cpu and value.dtype != torch.float64


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    cache = _thread.weight_casts
    is_weight = value.is_leaf and value.requires_grad and value.dtype == torch.float32
    if cache is None or not is_weight or not torch.is_autocast_cache_enabled():
        return value.to(dtype)
    # As on CUDA a weight is cast once, so the gradients of its uses are summed in half.
    key = id(value), dtype, torch.is_grad_enabled()
    if key not in cache:
        cache[key] = value, value.to(dtype)
    return cache[key][1]


def _by_rule(op: Any, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
    half = torch.get_autocast_dtype("cpu")
    if rule == "refused":
        raise RuntimeError(_REFUSAL)
    if rule == "float32_result":
        given = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
        if _is_eligible(args[0]) and given.get("dtype") is None:
            kwargs = kwargs | {"dtype": torch.float32}
        return op(*args, **kwargs)
    dtype = half if rule == "half" else torch.float32
    if rule == "widest":
        dtypes = {value.dtype for value in internals.tree_leaves(args) if _is_eligible(value)}
        dtype = half if dtypes == {half} else torch.float32
    result = op(*_cast(args, dtype), **{name: _cast(v, dtype) for name, v in kwargs.items()})
    return result.to(args[0].dtype) if rule == "rounded" and _is_eligible(args[0]) else result


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    """oneDNN has no float16 LSTM on most CPUs."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def _kernel(name: str, op: Any, rule: Rule | None, native: Any) -> Any:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _thread.follows_cuda and native is not None:
            return native.call_boxed(keys, *args, **kwargs)
        # A model that is written for a GPU opts out with autocast("cuda", enabled=False).
        is_on = _thread.follows_cuda and torch.is_autocast_enabled("cuda")
        with internals.without_function_modes():
            if is_on and rule is None:  # Unlisted, but the ops that it consists of may be listed.
                result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            with internals.without_cpu_autocast():
                if rule is None or not is_on:
                    return op(*args, **kwargs)
                with without_onednn() if name in RECURRENT else contextlib.nullcontext():
                    return _by_rule(op, rule, args, kwargs)

    return kernel


@functools.cache
def _kernels() -> dict[str, Any]:
    rules: dict[str, Rule] = dict.fromkeys(RECURRENT, "half") | dict.fromkeys(ROUNDED, "rounded")  # type: ignore[assignment]
    # An older PyTorch has shorter lists.
    rules |= {n: CUDA_RULES[n] for n in internals.autocast_ops("AutocastCUDA") if n in CUDA_RULES}
    on_cpu, kernels = internals.autocast_ops("AutocastCPU"), {}
    for name in {*rules, *on_cpu}:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        native = torch.library.get_kernel(op, "AutocastCPU") if name in on_cpu else None
        kernels[name] = _kernel(name, op, rules.get(name), native)
    return kernels


class _Registration:
    """Kernels are registered for the whole process, for as long as any thread needs them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._library: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                kernels, self._library = _kernels(), torch.library.Library("aten", "IMPL")
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
                    for name, kernel in kernels.items():
                        self._library.impl(name, kernel, "AutocastCPU", with_keyset=True)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                internals.unregister(self._library)


_registration = _Registration()


@contextlib.contextmanager
def cuda_lists(dtype: Any) -> Iterator[None]:
    """In this block and thread, CPU autocast follows CUDA's lists wherever it is switched on."""
    before = (
        _thread.follows_cuda,
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
    )
    with _registration:
        _thread.follows_cuda = True
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            yield
        finally:
            _thread.follows_cuda = before[0]
            torch.set_autocast_enabled("cuda", before[1])
            torch.set_autocast_dtype("cuda", before[2])


@contextlib.contextmanager
def suspended(device: str) -> Iterator[None]:
    """Switches off the caller's autocast, and shares no cached cast of a weight with it."""
    outer, _thread.weight_casts = _thread.weight_casts, None
    torch.clear_autocast_cache()
    try:
        with torch.autocast(device, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()
        _thread.weight_casts = outer


def check_half(dtype: Any) -> Any:
    """Takes amptutor's dtypes too."""
    found = getattr(torch, dtype.name, None) if hasattr(dtype, "is_half") else dtype
    if found not in HALVES:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, but got {dtype!r}.")
    return found


@contextlib.contextmanager
def cuda_autocast(dtype: Any = torch.float16, *, enabled: bool = True) -> Iterator[None]:
    """`torch.autocast` for tensors on a CPU, with the lists of ops that CUDA's has.

    Checkpointing runs the forward pass again, so put such a model's `backward()` in a block with
    `enabled=False`: that keeps the lists, and casts nothing by itself.
    """
    dtype, outer = check_half(dtype), _thread.weight_casts
    _thread.weight_casts = {} if outer is None and enabled else outer
    try:
        with cuda_lists(dtype), torch.autocast("cpu", dtype=dtype, enabled=enabled):
            yield
    finally:
        _thread.weight_casts = outer
