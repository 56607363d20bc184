"""`from_torch` brings a PyTorch model in, so that its precision can be explained and diagnosed.

watching, exporting    run `torch.export`, and note each op's line and autocast block
recording, writes      the result as plain data, with in-place writes turned into values
aten, playback         run it on our tensors
survey, checking       refuse what is unsupported; warn; compare with PyTorch
modules, importer      the module that the user gets, and its exports
pytorch_fix            a diagnosis's fix, as PyTorch code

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
