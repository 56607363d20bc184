"""Takes each linear layer's operands while PyTorch runs a model.

`F.linear` is seen as it is called. Other layers, such as the projections inside attention and
transformers' `Conv1D`, show as a matmul kernel whose right operand lies in a parameter's memory.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from amptutor.formats.dtypes import HostArray
from amptutor.observe.operands import LayerOperands, as_matrix, layer_names
from amptutor.pytorch import internals
from amptutor.pytorch.diagnosing.preserving import storage_of

_MATMULS = ("mm", "addmm", "bmm")


def _on_host(tensor: Any) -> HostArray:
    with internals.unobserved():
        return as_matrix(tensor.detach().to("cpu", torch.float32).numpy())


@dataclass
class _SeenLayer:
    module: str
    tensors: dict[str, HostArray]
    gradients: tuple[str, ...]  # the backward matmuls that autograd would run
    storage: Any  # the weight's, or None if it is computed and no parameter

    def take_gradient(self, gradient: Any) -> None:
        if gradient is not None:
            self.tensors["grad_output"] = _on_host(gradient).reshape(len(self.tensors["input"]), -1)


class LinearLayers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._layers, self._in_linear = model, list[_SeenLayer](), False
        self._running = [""]
        self._waiting: list[tuple[Any, _SeenLayer]] = []  # results that autograd has yet to see
        self._owners: dict[Any, list[str]] = {}  # the modules whose parameters are in a storage
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if (storage := storage_of(parameter)) is not None:
                self._owners.setdefault(storage, []).append(name.rpartition(".")[0])

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = lambda *_, path=path: self._running.append(path)  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with self:
                yield
        self._hook_waiting()

    def _add(self, x: Any, weight: Any, *, is_transposed: bool = False) -> _SeenLayer:
        """A weight that a child of the running module owns, as attention's do, names the layer."""
        running = self._running[-1]
        owners = self._owners.get(storage_of(weight), [])
        inside = [name for name in owners if not running or f"{name}.".startswith(f"{running}.")]
        needs = {"grad_input": x.requires_grad, "grad_weight": weight.requires_grad}
        with internals.unobserved():
            matrix = weight[0] if weight.ndim == 3 else weight
            matrix = matrix.T if is_transposed else matrix
        layer = _SeenLayer(
            inside[0] if len(inside) == 1 else running,
            {"input": _on_host(x), "weight": _on_host(matrix)},
            tuple(name for name, is_needed in needs.items() if is_needed),
            storage_of(weight) if owners else None,
        )
        self._layers.append(layer)
        return layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.linear:
            return func(*args, **kwargs)
        self._in_linear = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_linear = False
        given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
        if not _are_plain(given["input"], given["weight"]):
            return result
        layer = self._add(given["input"], given["weight"])
        if not result.requires_grad:
            return result
        result.register_hook(layer.take_gradient)
        return result.clone()  # An in-place op on a view would drop the hook.

    def _hook_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for result, layer in waiting:
            if result.grad_fn is None:
                self._waiting.append((result, layer))
            else:
                result.grad_fn.register_prehook(lambda got, to=layer: to.take_gradient(got[0]))

    def on_kernel(self, kernel: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._hook_waiting()
        result = run(*args, **kwargs)
        if kernel.overloadpacket.__name__ in _MATMULS and not self._in_linear:
            x, weight = args[-2:]
            is_weight = _are_plain(x, weight) and storage_of(weight) in self._owners
            if is_weight and (weight.ndim == 2 or len(weight) == 1 or not weight.stride(0)):
                layer = self._add(x, weight, is_transposed=True)
                self._waiting += [(result, layer)] * bool(layer.gradients)
        return result

    def operands(self) -> list[LayerOperands]:
        """The paths are a graph's, so that a recipe's `exclude` means the same for both."""
        paths, calls = [], Counter[str]()
        for layer in self._layers:
            parts = ["model", *filter(None, layer.module.split("."))]
            modules = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
            paths.append([f"{modules[0]}/linear_{calls[layer.module]}", *modules])
            calls[layer.module] += 1
        return [
            LayerOperands(
                name.removeprefix("model."),
                each,
                layer.tensors,
                ("output", *(layer.gradients if "grad_output" in layer.tensors else ())),
            )
            for layer, name, each in zip(self._layers, layer_names(paths), paths, strict=True)
        ]

    def unmeasured_weights(self) -> list[str]:
        """Weight matrices that no layer was seen to use. An embedding has no matmul.

        They go by their module's name, unless a layer of that module was measured.
        """
        seen = {layer.module for layer in self._layers}
        used = {layer.storage for layer in self._layers} - {None}
        # A computed weight may come from any parameter of its module.
        computing = {layer.module for layer in self._layers if layer.storage is None}
        names = (
            name if path in seen else path or "the model itself"
            for path, module in self._model.named_modules()
            if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
            if path.partition(".parametrizations")[0] not in computing
            for name, parameter in module.named_parameters(path, recurse=False)
            if parameter.ndim > 1 and storage_of(parameter) not in used
        )
        return list(dict.fromkeys(names))


def _are_plain(*tensors: Any) -> bool:
    return all(storage_of(t) is not None and t.is_floating_point() and t.numel() for t in tensors)
