"""`from_torch` brings a PyTorch model in, so that its precision can be explained and diagnosed.

notes, watching             follow the model's Python through `torch.export`
dtype_reads, limits         `h.dtype` and `finfo(h.dtype)` remember `h`
custom_functions            an `autograd.Function` keeps its backward
branches, python_state      what an export cannot see: branches on values, state in attributes
exporting, steps, writes    the result as plain data (`exported`), with writes turned into values
aten, scatters, randomness  ATen's ops in ours; `casting` has the casts that follow a tensor
decomposing, formulas       the other ops, from PyTorch's decompositions
playback                    runs the steps on our tensors
survey, checking            refuse what is unsupported; warn; compare with PyTorch
modules, settings, importer the module that the user gets, and its exports
pytorch_fix                 a diagnosis's fix, as PyTorch code

Only `importer` and what it alone uses import torch.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

from amptutor.layers.module import Module


def from_torch(
    module: Any, example_args: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> Module:
    """A trainable copy of a `torch.nn.Module`, with its parameter names and calling convention.

    Its ops carry the module paths and source lines of the PyTorch code. It is checked against
    PyTorch on the example. A call with other shapes, Python arguments or train and eval modes
    exports `module` again. Raises `GraphError` with a list of all the ops that are unsupported.
    """
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            'from_torch needs PyTorch. Install the extra: pip install "amptutor[torch]"',
            name="torch",
        )
    from amptutor.pytorch.importing.importer import import_module

    return import_module(module, example_args, example_kwargs)
