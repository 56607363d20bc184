"""`flow.pytorch.diagnose`: checks its arguments, and hands a replayer to the verdicts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from amptutor.amp.scaler import Rule
from amptutor.diagnosis.diagnose import calls_of, make_report
from amptutor.diagnosis.report import Report
from amptutor.formats.dtypes import float16
from amptutor.ir.program import CONSTANT, INPUT
from amptutor.observe.sources import Arguments
from amptutor.pytorch import internals
from amptutor.pytorch.autocasting import HALVES, check_half
from amptutor.pytorch.diagnosing.fix import describe_torch_fix
from amptutor.pytorch.diagnosing.op_records import our_dtype
from amptutor.pytorch.diagnosing.preserving import tensors_in
from amptutor.pytorch.diagnosing.replayer import TorchReplayer
from amptutor.pytorch.diagnosing.running import DiagnosisJob, OwnStep
from amptutor.pytorch.diagnosing.state import inner_optimizer
from amptutor.support.checks import check_choice, check_number


def scaling(loss_scale: Any) -> tuple[float | None, Rule | None]:
    if not isinstance(loss_scale, torch.amp.GradScaler):
        is_given = loss_scale is not None
        return float(check_number("loss_scale", loss_scale, above=0)) if is_given else None, None
    if not loss_scale.is_enabled():
        return None, None
    # PyTorch's scaler has no floor. But under 1, the scale is no longer the trouble.
    scale = float(loss_scale.get_scale()) or 1.0
    factors = loss_scale.get_growth_factor(), loss_scale.get_backoff_factor()
    return scale, Rule(*factors, loss_scale.get_growth_interval(), min(scale, 1.0))


def _unwrapped(optimizer: Any) -> Any:
    optimizer = inner_optimizer(optimizer)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, but got {type(optimizer).__name__}."
        )
    return optimizer


def device_of(model: Any, inputs: Any) -> Any:
    tensors = [*model.parameters(), *model.buffers(), *tensors_in(internals.tree_leaves(inputs))]
    if any(map(torch.nn.parameter.is_lazy, tensors)) or any(t.is_meta for t in tensors):
        raise ValueError(
            "The model has weights with no values. Load them, or call a lazy model once, first."
        )
    return next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))


def checked_call(function: str, model: Any, args: Any, kwargs: Any, loss_fn: Any) -> Arguments:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"flow.pytorch.{function} takes a torch.nn.Module, but got {type(model).__name__}. "
            f"For an nn.Graph, use flow.{function}."
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs must be a dict, but got {type(kwargs).__name__}. "
            f"Pass several inputs as one tuple: {function}(model, (x, y))."
        )
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the model's output, but got {loss_fn!r}.")
    if isinstance(args, Mapping) and kwargs is None:  # such as a tokenizer's result
        args, kwargs = (), args
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    return args, dict(kwargs or {})


def _left_unjudged(replayer: TorchReplayer) -> Iterator[str]:
    """What "healthy" does not cover, though the model's training may depend on it."""
    job = replayer.job
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    if job.backward is None and trained and not replayer.is_training:
        yield (
            "The model is in training mode, but gave no loss that has gradients, so only its "
            "forward pass was judged. Pass loss_fn=, or backward=False if that is enough."
        )
    if job.backward and not replayer.is_training:
        yield "No weight of the model has a gradient, and those of other tensors are not judged."
    if replayer.is_training and job.optimizer is None and any(p.dtype in HALVES for p in trained):
        yield "Updates to half weights often round away. Pass optimizer= to have them judged."
    if reason := replayer.unchecked.get(replayer.settings):
        yield (
            f"No separate float32 run could check this, because {reason}. Harm that goes through "
            "an index, a branch or a number in Python may have been missed."
        )


def _bad_before_the_step(replayer: TorchReplayer) -> Iterator[str]:
    """Float32 cannot undo an overflow that came with the data, but half may have caused it."""
    for replay in replayer.replays(replayer.settings):
        for node in replay.program.nodes:
            is_data = node.op in (INPUT, CONSTANT) and node.dtype is float16
            if is_data and replay.nonfinite_in_leaf(node.name):
                yield (
                    f"A {node.dtype} tensor ({node.name}) holds inf or NaN before the step begins. "
                    "If it overflowed where it was made, half precision is the cause after all: "
                    "make it in float32."
                )


def diagnose(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: Any = torch.float16,
    loss_fn: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    loss_scale: Any = None,
    optimizer: Any = None,
    rules: str = "cuda",
    more_batches: Any = (),
) -> Report:
    """Runs `model(*args, **kwargs)` in PyTorch beside a float32 reference, and says what is wrong.

    `dtype` is autocast's; None runs a model with half weights as it is. `loss_fn` makes a loss of
    the output, unless that is a scalar or has a `.loss`. By default a model in training mode that
    has a loss also runs `backward`, at `loss_scale`: a number or a `GradScaler`. The update of an
    `optimizer` is judged too. On a CPU, `rules` chooses between CUDA's autocast lists and the
    CPU's "native" ones. The model, the optimizer and the random generators are left as they were.
    """
    own_step, args = (args, ()) if isinstance(args, OwnStep) else (None, args)
    call = checked_call("diagnose", model, args, kwargs, loss_fn)
    check_choice("rules", rules, ("cuda", "native"))
    autocast = None if dtype is None else our_dtype(check_half(dtype))
    calls = calls_of(*call, more_batches)
    device = device_of(model, calls)
    if backward is None and not model.training:
        backward = False

    like_cuda = rules == "cuda" and device.type == "cpu"
    scale, rule = scaling(loss_scale)
    optimizer, has_grad_scaler = _unwrapped(optimizer), rule is not None
    job = DiagnosisJob(
        model, device, loss_fn, backward, optimizer, like_cuda, has_grad_scaler, own_step
    )
    with contextlib.closing(job.progress):
        replayer = TorchReplayer(job, calls, autocast, scale, rule)
        # Now, so that the report does not hold on to the model.
        ranges = [replayer.ranges(number) for number in range(len(calls))]
        report = make_report(replayer, ranges.__getitem__, describe_torch_fix)
    caveats = {"healthy": _left_unjudged, "not_amp": _bad_before_the_step}.get(report.verdict)
    if caveats is None:
        return report
    return replace(report, warnings=(*dict.fromkeys(caveats(replayer)), *report.warnings))
