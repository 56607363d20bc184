"""Follows each kernel with the same kernel in float32, on shadows of its tensors.

Shadows belong to storages, so views and in-place writes need no rule of their own. Only what
depends on a rounding has one. Indices, masks, branches and random draws come from the real run.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from amptutor.observe.replays import Choices
from amptutor.pytorch import internals
from amptutor.pytorch.autocasting import HALVES
from amptutor.pytorch.diagnosing.chance import SOFTMAXES, Chance, dropped, is_random, masked_rows
from amptutor.pytorch.diagnosing.comparing import compare_choices
from amptutor.pytorch.diagnosing.preserving import storage_of, tensors_in
from amptutor.pytorch.diagnosing.progress import Progress

aten = torch.ops.aten
_CAST = internals.aten_op("_to_copy").default
_MATMULS = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.convolution,
    aten.convolution_backward,
}


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _mapped(function, value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_mapped(function, item) for item in tree]
    return function(tree)


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_complex or (tensor.is_floating_point() and tensor.itemsize > 1))


def _upcast(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def laid_over(storage: Any, like: Any, dtype: Any) -> Any:
    """The elements of `like`, in another storage."""
    empty = torch.empty(0, dtype=dtype, device=like.device)
    view = empty.set_(storage, like.storage_offset(), like.shape, like.stride())
    return view.conj() if like.is_conj() else view


def _fills_its_storage(tensor: Any) -> bool:
    return not tensor.storage_offset() and tensor.untyped_storage().nbytes() == tensor.nbytes


class Shadows(internals.DispatchMode):
    """With `follows` off it keeps none, and only notes what `undo_writes` needs."""

    def __init__(
        self,
        progress: Progress,
        chance: Chance | None = None,
        *,
        follows: bool,
        like_cuda: bool = False,
    ) -> None:
        super().__init__()
        self._progress, self.follows, self._like_cuda = progress, follows, like_cuda
        self.chance = chance  # hears of each kernel of the forward pass
        # Gets each kernel, a function that runs it, and its arguments.
        self.listener: Callable[[Any, Callable[..., Any], Any, Any], Any] | None = None
        self.choices: weakref.WeakKeyDictionary[Any, Choices] = weakref.WeakKeyDictionary()
        self.overwritten: dict[Any, Any] = {}  # older storages, with a copy from before the run
        self._generators: list[tuple[Any, Any]] = []  # the model's own, with their earlier states
        self._shadows: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        # The half copy of a weight has the weight itself as its shadow, until either is written.
        self._borrowers: weakref.WeakSet[Any] = weakref.WeakSet()

    def undo_writes(self) -> None:
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for storage, before in self.overwritten.items():
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            storage.copy_(before)

    def has_shadow(self, tensor: Any) -> bool:
        storage = storage_of(tensor)
        return storage is not None and storage in self._shadows and _is_inexact(tensor)

    def reference(self, value: Any) -> Any:
        """What an argument would be in float32."""
        if isinstance(value, torch.dtype):
            return torch.float32 if value in HALVES else value
        if not isinstance(value, torch.Tensor) or not self.has_shadow(value):
            return _upcast(value)
        return laid_over(self._shadows[value.untyped_storage()], value, self.reference(value.dtype))

    def set_reference(self, tensor: Any, exact: Any) -> None:
        if (storage := storage_of(tensor)) is None or not _is_inexact(tensor):
            return
        if exact.shape != tensor.shape:
            return
        is_alike = exact.stride() == tensor.stride() and exact.dtype == self.reference(tensor.dtype)
        if is_alike and _fills_its_storage(tensor) and _fills_its_storage(exact):
            self._shadows[storage] = exact.untyped_storage()
        else:
            self._give_shadow(tensor)
            self.reference(tensor).copy_(exact)

    def _give_shadow(self, tensor: Any) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in self._shadows and _is_inexact(tensor):
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
            exact = whole.to(self.reference(tensor.dtype), copy=True)
            self._shadows[storage] = exact.untyped_storage()

    def _before_write(self, tensor: Any) -> None:
        if (storage := storage_of(tensor)) is None:
            return
        if storage not in self._made and storage not in self.overwritten:
            self.overwritten[storage] = storage.clone()
        if storage in self._borrowers or storage in self.overwritten:
            for borrower in list(self._borrowers):
                if storage is borrower or storage is self._shadows[borrower]:
                    self._shadows[borrower] = self._shadows[borrower].clone()
                    self._borrowers.discard(borrower)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            is_view = op.is_view or torch.Tag.inplace_view in op.tags
            return op(*args, **kwargs) if is_view else self._run(op, args, kwargs)

        self._progress.show_if_due()
        with internals.without_function_modes():
            if self.listener is None:
                return run(*args, **kwargs or {})
            return self.listener(op, run, args, kwargs or {})

    def _real(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._like_cuda and op.overloadpacket in _MATMULS and "out" not in kwargs:
            # A GPU sums in float32 and rounds once. A CPU's half kernels are many times slower.
            dtype, *others = {tensor.dtype for tensor in tensors_in(args)}
            if dtype in HALVES and not others:
                wide = op(*map(_upcast, args), **kwargs)
                if isinstance(wide, tuple):
                    return tuple(part if part is None else part.to(dtype) for part in wide)
                return wide.to(dtype)
        return op(*args, **kwargs)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs, written = tensors_in((args, kwargs)), []
        if names := internals.written_arguments(op):
            given = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
            written = tensors_in([given.get(name) for name in names])
        for tensor in written:
            self._before_write(tensor)
        is_followed = self.follows and "empty" not in op.__name__
        is_followed = is_followed and (
            kwargs.get("dtype") in HALVES
            or any(tensor.dtype in HALVES or self.has_shadow(tensor) for tensor in inputs)
        )
        for tensor in written if is_followed else ():
            self._give_shadow(tensor)

        for value in (*args, *kwargs.values()) if is_random(op) else ():
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))

        result = self._real(op, args, kwargs)
        if self.chance is not None:
            self.chance.on_kernel(op, args, kwargs, result)
        outputs = [t for t in tensors_in(result) if not any(t is target for target in written)]
        self._made.update(filter(lambda s: s is not None, map(storage_of, outputs)))
        if is_followed and not self._borrows(op, inputs, result):
            self._follow(op, args, kwargs, result, written)
        return result

    def _borrows(self, op: Any, inputs: list[Any], result: Any) -> bool:
        if op is not _CAST or result.dtype not in HALVES:
            return False
        (source,) = inputs
        storage = storage_of(source)
        if storage is None or storage in self._made or storage in self._shadows:
            return False
        is_alike = (source.stride(), source.device) == (result.stride(), result.device)
        if source.dtype != torch.float32 or not is_alike or not _fills_its_storage(source):
            return False
        self._shadows[result.untyped_storage()] = storage
        self._borrowers.add(result.untyped_storage())
        return True

    def _follow(self, op: Any, args: Any, kwargs: Any, result: Any, written: list[Any]) -> None:
        outputs = tensors_in(result)
        if not outputs and not written:
            return
        wide_args, wide_kwargs = _mapped(self.reference, (args, kwargs))
        exact: Any = None
        if op is aten.native_dropout.default:
            exact = dropped(wide_args, result[1]), result[1]
        # A write to an integer tensor has happened already, and must not happen twice.
        elif not is_random(op) and all(map(self.has_shadow, written)):
            try:
                exact = [op(*wide_args, **wide_kwargs)]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # The kernel takes only half, or rejects these values.
                exact = None
        if exact is None:
            for tensor in filter(self.has_shadow, written):
                self.reference(tensor).copy_(tensor)
            return
        if op in SOFTMAXES and (rows := masked_rows(op, wide_args, wide_kwargs)) is not None:
            exact[0].copy_(result.where(rows & result.isfinite(), exact[0]))
        for real, wide in zip(outputs, tensors_in(exact), strict=False):
            if any(real is target for target in written) or storage_of(real) is None:
                continue
            if _is_inexact(real):
                self.set_reference(real, wide)
            elif real.shape == wide.shape and real.numel():
                choices = compare_choices(op, wide_args, wide_kwargs, real, wide)
                self.choices[real.untyped_storage()] = choices
