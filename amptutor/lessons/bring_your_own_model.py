"""The exercises of the notebook on PyTorch models, and its messages for what may be missing."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import amptutor as flow
from amptutor.amp.policy import matches
from amptutor.lessons.checking import Mistake, exercise, given_as, require


def need_packages(*names: str) -> None:
    """For released copies of the notebook. Today's calls `extras.install_missing`."""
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


def _judge_choice(found: list[str], wanted: list[str]) -> None:
    if extra := [name for name in found if name not in wanted]:
        raise Mistake(f"That also picks `{extra[0]}`, which is no `wo` layer of the encoder.")
    if missed := [name for name in wanted if name not in found]:
        raise Mistake(f"That leaves out `{missed[0]}`. A `*` stands for any text.")


def _is_wanted(module: str) -> bool:
    return "encoder" in module.split(".") and module.endswith(".wo")


@exercise
def check_module_pattern(pattern: str) -> str:
    """A pattern for the `wo` layers of all the blocks of Flan-T5's encoder, and nothing else."""
    import torch
    import transformers

    entry = given_as(pattern, str, "text")
    config = transformers.T5Config(num_layers=8, feed_forward_proj="gated-gelu")
    with torch.device("meta"):  # Only the names are needed.
        names = list(dict(transformers.T5ForConditionalGeneration(config).named_modules()))
    found = [name for name in names if fnmatchcase(name, entry)]
    wanted = list(filter(_is_wanted, names))
    require(found, f"That picks no module. It must match a whole name, such as `{wanted[0]}`.")
    _judge_choice(found, wanted)
    return f"It picks those {len(found)} layers, and nothing else."


@exercise
def check_pattern(pattern: str, plan: Any) -> str:
    """The same as a `keep_fp32` entry, for the plan of an imported model."""
    entry = given_as(pattern, str, "text")
    found = list(dict.fromkeys(op.module for op in plan.ops if matches(entry, op)))
    require(found, "That matches no op. A path starts with the graph's `model.`.")
    _judge_choice(found, [op.module for op in plan.ops if _is_wanted(op.module)])
    linears = sum(op.op == "linear" for op in plan.ops)
    return f"It keeps {len(found)} of the {linears} linear layers in float32."


@exercise
def check_energy(module: Any) -> str:
    """A PyTorch module that gives x @ x.T for entries near 300, also under autocast."""
    import torch

    require(isinstance(module, torch.nn.Module), "Pass a module: `check_energy(Energy())`.")
    x = torch.tensor([[300.0, -290.0, 17.0], [310.0, 280.0, -5.0]])
    expected = x.double() @ x.double().T
    for given, name in ((x, "float32"), (x.half(), "float16")):
        # With no GPU, a region for "cuda" warns.
        with warnings.catch_warnings(action="ignore"), flow.pytorch.cuda_autocast(torch.float16):
            result = module(given.clone())
        require(
            isinstance(result, torch.Tensor) and result.shape == expected.shape,
            "For an `x` of 2 by 3, `forward` should return `x @ x.T`, a tensor of 2 by 2.",
        )
        if not result.isfinite().all():
            raise Mistake(f"For an `x` in {name} it overflows. {_why_it_overflows(module, given)}")
        require(
            (result.double() - expected).abs().max() < 1e-3 * expected.max(),
            f"It is finite, but no longer `x @ x.T`: the first entry is {result[0, 0].item():,g} "
            f"and the second {result[0, 1].item():,g}, for {expected[0, 0].item():,g} and "
            f"{expected[0, 1].item():,g}.",
        )
    return (
        "It is right for an `x` in float32 and in float16. Mind that a region holds only for the "
        "device that it names: `x.device.type` is the right one everywhere."
    )


def _why_it_overflows(module: Any, x: Any) -> str:
    with warnings.catch_warnings(action="ignore"):
        is_autocasts_doing = module(x.clone()).isfinite().all()
    if is_autocasts_doing:
        return (
            "With no autocast around it, it does not. Autocast casts a matmul's inputs down, "
            "whatever `.float()` made them, unless the matmul is in a region that turns it off."
        )
    if x.itemsize == 2:
        return (
            "It does so with no autocast too, so `forward` computes or returns float16. Turning "
            "autocast off does not widen what is half, and this result is too large to cast back."
        )
    return "It does so with no autocast too, so something in `forward` makes float16."
