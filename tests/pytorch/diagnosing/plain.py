"""Checks a diagnosis in plain PyTorch, with no shadow and no verdict of ours."""

import contextlib
import copy
import pickle
import warnings
from typing import NamedTuple

import torch

import amptutor as flow


class Step(NamedTuple):
    output: torch.Tensor
    gradients: dict


def plain_step(model, inputs, dtype=None, scale=None):
    """On a copy of the model. One in training mode gives its loss, and runs backward."""
    model, scale = copy.deepcopy(model), scale or 1.0
    with torch.random.fork_rng():
        with flow.pytorch.cuda_autocast(dtype) if dtype else contextlib.nullcontext():
            output = model(*inputs)
        if model.training:
            with flow.pytorch.cuda_autocast(dtype or torch.float16, enabled=False):
                (output.float() * scale).backward()
    trained = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
    return Step(output.detach().float(), {name: grad.float() / scale for name, grad in trained})


def float32_step(model, inputs):
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    return plain_step(copy.deepcopy(model).float(), wide)


def error(own, exact):
    return float((own - exact).norm() / exact.norm())


def worst_error(step, exact):
    """Of the output and each gradient; inf for a NaN. A loss near 0 is judged absolutely."""
    errors = [
        error(step.gradients.get(name, 0), gradient)
        for name, gradient in exact.gradients.items()
        if gradient.any()
    ]
    floor = 1.0 if exact.output.numel() == 1 else 0.0
    errors.append(float((step.output - exact.output).norm() / exact.output.norm().clamp(min=floor)))
    return float(torch.tensor(errors).nan_to_num(torch.inf, torch.inf).max())


def fixed_steps(report, model, inputs, dtype, scale=None):
    """With `apply`, after a trip through pickle, and then with the code that needs no amptutor."""
    fix = report.fix
    pasted = copy.deepcopy(model)
    assert "amptutor" not in fix.other_code["PyTorch"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*CUDA is not available|This fix changes nothing")
        applied = pickle.loads(pickle.dumps(fix.apply(copy.deepcopy(model))))
        exec(fix.other_code["PyTorch"], {"model": pasted, "__name__": __name__})
    for fixed in (applied, pasted):
        assert list(fixed.state_dict()) == list(model.state_dict())
        yield plain_step(fixed, inputs, fix.dtype or dtype, fix.scale or scale)
