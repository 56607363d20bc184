"""The exercises of the notebook on PyTorch models, and its messages for what may be missing."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import amptutor as flow
from amptutor.amp.policy import matches
from amptutor.lessons.checking import exercise, given_as, require


def need_packages(*names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"This notebook needs {' and '.join(missing)}. Run this in a new cell, then restart "
            f"the kernel:\n\n    %pip install {' '.join(missing)}"
        )


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{name} could not be loaded. ({reason})\nCheck the connection and run this cell "
            "again. Or fetch the model on another machine, copy its folder next to this notebook, "
            'and set MODEL = "./model":\n\n'
            f"    hf download {name} --local-dir model"
        ) from None


@exercise
def check_pattern(pattern: str, plan: Any) -> str:
    """One `keep_fp32` entry for the `wo` layers of all the encoder's blocks, and no others."""
    entry = given_as(pattern, str, "text")
    linears = [op for op in plan.ops if op.op == "linear"]
    found = {op.module for op in linears if matches(entry, op)}
    wanted = {op.module for op in linears if ".encoder." in op.module and op.module.endswith(".wo")}
    require(found, "That matches no linear layer. A path starts with the graph's `model.`.")
    if extra := sorted(found - wanted):
        require(False, f"That also keeps `{extra[0]}`, which has room to spare in float16.")
    if missed := sorted(wanted - found):
        require(False, f"That leaves `{missed[0]}` in float16. A `*` stands for any text.")
    return f"It keeps {len(found)} of the {len(linears)} linear layers in float32."


class _Autocast(flow.nn.Graph):
    def __init__(self, model: flow.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.config.enable_amp(True, dtype=flow.float16, policy="pytorch")

    def build(self, x: flow.Tensor) -> Any:
        return self.model(x)


@exercise
def check_energy(module: Any) -> str:
    """A PyTorch module that gives x @ x.T for entries of 300, also under autocast."""
    x = np.full((2, 2), 300, dtype=np.float32)
    with warnings.catch_warnings(action="ignore"):
        graph = _Autocast(flow.from_torch(module, example_args=(x,)))
    report = flow.diagnose(graph, x)
    if report.culprit is not None:
        has_region = any(not op.should_auto_cast for op in report.plan.ops)
        hint = (
            "The value is inf before it enters your region."
            if has_region
            else "Autocast casts a matmul's inputs down again, whatever `.float()` made them."
        )
        require(False, f"Still `{report.verdict}`, at `{report.culprit.name}`. {hint}")
    result = graph(x).numpy()
    require(
        np.array_equal(result, x @ x.T),
        f"It is finite, but no longer `x @ x.T`: the result is {result.tolist()}.",
    )
    return "The product is computed in float32, where 180,000 fits."
