"""One step of the user's model, which leaves no trace on it."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from amptutor.formats.dtypes import DType
from amptutor.observe.measurements import Comparison
from amptutor.observe.replays import StateFault
from amptutor.observe.sources import Arguments
from amptutor.pytorch import autocasting, internals
from amptutor.pytorch.diagnosing import comparing, state
from amptutor.pytorch.diagnosing.calls import Calls
from amptutor.pytorch.diagnosing.chance import Chance
from amptutor.pytorch.diagnosing.forward import ForwardTrace
from amptutor.pytorch.diagnosing.gradients import BackwardTrace, backward_into
from amptutor.pytorch.diagnosing.op_records import torch_dtype
from amptutor.pytorch.diagnosing.patches import Patch
from amptutor.pytorch.diagnosing.preserving import (
    copied_inputs,
    named_state,
    preserved,
    storage_of,
    tensors_in,
)
from amptutor.pytorch.diagnosing.progress import Progress
from amptutor.pytorch.diagnosing.shadows import Shadows

_FAR_BUFFER = 0.5  # a relative error


class UsageError(ValueError):
    """The arguments of `diagnose` are at fault, and not the model."""


@dataclass(frozen=True)
class OwnStep:
    """Stands for the inputs, where a watched loop does not call the model but its parts."""

    run: Callable[[], Any]


@dataclass(frozen=True)
class DiagnosisJob:
    """What stays the same in all the runs of one diagnosis."""

    model: Any
    device: Any
    loss_fn: Any
    backward: bool | None  # None: if there is a loss
    optimizer: Any
    like_cuda: bool  # a CPU that follows CUDA's rules
    has_grad_scaler: bool
    own_step: OwnStep | None = None
    stops_after_forward: bool = False
    progress: Progress = field(default_factory=Progress)
    weight_copies: dict[tuple[str, DType], Comparison] = field(default_factory=dict)


class Trial(NamedTuple):
    """What differs between runs."""

    patch: Patch
    half: DType  # the format that gradients may vanish in
    autocasts: bool
    scale: float
    may_match: bool  # whether inputs of mixed dtypes are the patch's doing
    compares: bool = True  # False for a quick forward pass that only finds the dtypes
    counts: bool = False
    is_reference: bool = False  # with the inputs in float32, and no gradient judged


@dataclass
class Run:
    forward: ForwardTrace
    chance: Chance
    outputs: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()
    gradients: Mapping[str, str] = field(default_factory=dict)
    state_faults: list[StateFault] = field(default_factory=list)
    error: Exception | None = None  # what ended it early
    failed_op: str | None = None  # the op whose backward pass that was in
    warnings: tuple[str, ...] = ()
    samples: dict[str, Any] = field(default_factory=dict)  # of the shadow of each floating result
    gradient_samples: dict[str, Any] = field(default_factory=dict)
    changed_masks: Mapping[str, float] = field(default_factory=dict)  # as `BackwardTrace` has them


def callee(model: Any) -> Any:
    """A parallel wrapper would wait for the other ranks, or run the model in other threads."""
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    while isinstance(model := internals.uncompiled(model), wrappers):
        model = model.module
    return model


def _forward_of(job: DiagnosisJob, patch: Patch) -> Any:
    return patch.wrapped(job.own_step.run) if job.own_step else callee(job.model)


@contextlib.contextmanager
def sandbox(job: DiagnosisJob, shadows: Shadows) -> Iterator[None]:
    job.progress.runs += 1
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.enter_context(autocasting.suspended(job.device.type))
        stack.enter_context(preserved(job.model, job.device, job.loss_fn))
        stack.callback(shadows.undo_writes)
        if internals.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # These fused kernels keep a workspace that no shadow can follow, or take only half.
        if job.device.type != "cpu":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        elif any(isinstance(module, torch.nn.RNNBase) for module in job.model.modules()):
            stack.enter_context(autocasting.without_onednn())
        if job.backward is False:
            job.model.requires_grad_(False)
        yield


def loss_of(job: DiagnosisJob, loss_fn: Any, output: Any) -> Any:
    if loss_fn is not None:
        loss = loss_fn(output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"the shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise UsageError(f"loss_fn must return a tensor with one element, but gave {got}.")
        return loss
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    if job.backward:
        raise UsageError(
            "A backward pass needs a loss, but the model's output is no scalar and has no .loss. "
            "Pass loss_fn=, such as lambda logits: F.cross_entropy(logits, labels)."
        )
    return None


def _results(output: Any) -> list[Any]:
    leaves = internals.tree_leaves(output)
    # Such as a dataclass or a distribution.
    objects = (leaf for leaf in leaves if not isinstance(leaf, torch.Tensor | type))
    return tensors_in([leaves, [getattr(each, "__dict__", {}) for each in objects]])


def _is_spoiled(tensor: Any, shadows: Shadows, most_error: float = math.inf) -> bool:
    """A mask's -inf does not count."""
    if not tensor.is_floating_point() or not shadows.has_shadow(tensor):
        return False
    reference = shadows.reference(tensor)
    is_finite = reference.isfinite()
    if (is_finite & ~(tensor < math.inf)).any():
        return True
    if most_error == math.inf or not reference.numel():
        return False
    return comparing.compare(tensor, reference).error > most_error


def _spoiled_buffers(model: Any, shadows: Shadows) -> dict[str, Any]:
    """Float32 ones that took in a bad half value. Batch norm's means may be nothing but noise."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.dtype == torch.float32
        and _is_spoiled(buffer, shadows, math.inf if "mean" in name else _FAR_BUFFER)
    }


def _add_results(job: DiagnosisJob, output: Any, loss: Any, run: Run) -> None:
    """Beside a loss, the floating results and the buffers count only if they are plainly wrong."""
    forward, shadows, results = run.forward, run.forward.shadows, _results(output)
    judged = {}
    if loss is not None:
        floats = [r for r in results if r is not loss and _is_spoiled(r, shadows)]
        results = [result for result in results if not result.is_floating_point()] + floats
        run.losses = (forward.add_output(loss, "loss"),)
        judged[run.losses[0]] = loss
    elif not results:
        raise UsageError(
            f"The model's output, a {type(output).__name__}, holds no tensor to judge. "
            "Pass loss_fn= to make a loss of it."
        )
    for name, buffer in _spoiled_buffers(job.model, shadows).items():
        forward.warnings.append(f"The step spoils the buffer {name}, which counts as an output.")
        results.append(buffer)
    for place, result in enumerate(results):
        name = forward.add_output(result, f"output_{place}", may_be_scores=not place)
        run.outputs += (name,)
        judged[name] = result
    run.samples = {
        name: comparing.sample(shadows.reference(value), 2**15)
        for name, value in judged.items()
        if name in forward.tensors and storage_of(value) is not None
    }


def _named_inputs(model: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    try:
        named = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"input": (args, kwargs)}
    for name, value in named.items():
        tensors = tensors_in(internals.tree_leaves(value))
        for place, tensor in enumerate(tensors):
            yield f"{name}[{place}]" if len(tensors) > 1 else name, tensor


def _backward(job: DiagnosisJob, loss: Any, trial: Trial, run: Run) -> None:
    parameters = dict(job.model.named_parameters())
    if trial.is_reference:
        backward_into(loss.sum(), list(parameters.values()))
    else:
        backward = BackwardTrace(run.forward, trial.scale, trial.half.format.smallest)
        try:
            backward.run(loss, run.losses[0], list(parameters.values()))
        finally:
            run.gradients, run.failed_op = backward.gradients, backward.running
            run.changed_masks = backward.changed_masks
    with internals.unobserved():
        for name, parameter in parameters.items():
            if parameter.grad is not None and storage_of(parameter.grad) is not None:
                run.gradient_samples[name] = comparing.sample(parameter.grad, 256) / trial.scale


def _step(
    job: DiagnosisJob, call: Arguments, trial: Trial, run: Run, old: Mapping[str, Any]
) -> None:
    forward, shadows, dtype = run.forward, run.forward.shadows, torch_dtype(trial.half)
    model = _forward_of(job, trial.patch)
    args, kwargs = copied_inputs(call, widened=trial.is_reference)
    for name, tensor in () if job.own_step else _named_inputs(model, args, kwargs):
        forward.add_input(name, tensor)
    calls = Calls(job.device.type, forward.on_call, may_match=trial.may_match)
    autocast: Any = torch.autocast(job.device.type, dtype, enabled=trial.autocasts)
    lists: Any = contextlib.nullcontext()
    if job.like_cuda:  # The model may switch autocast on by itself.
        lists = autocasting.cuda_lists(dtype)
        autocast = autocasting.cuda_autocast(dtype) if trial.autocasts else autocast

    with lists, shadows:
        shadows.listener = calls.on_kernel
        with autocast, calls.following(job.model):
            output = model(*args, **kwargs)
            loss = loss_of(job, trial.patch.wrapped(job.loss_fn), output)
        shadows.listener = shadows.chance = None
        with internals.unobserved():
            _add_results(job, output, loss, run)
            run.state_faults += state.written_state(job.model, old, shadows)
        del output
        if job.stops_after_forward:
            return
        if job.backward and not loss.requires_grad:
            raise UsageError("backward=True, but the loss depends on nothing that requires grad.")
        if trial.compares and job.backward is not False and loss is not None and loss.requires_grad:
            _backward(job, loss, trial, run)
    if job.has_grad_scaler:
        run.state_faults += state.refused_by_scaler(job.model)
    if job.optimizer is not None and run.gradients:
        with torch.no_grad():
            run.state_faults += state.optimizer_update(job.model, job.optimizer, trial.scale)


def run_step(job: DiagnosisJob, call: Arguments, trial: Trial, chance: Chance) -> Run:
    shadows = Shadows(job.progress, chance, follows=trial.compares, like_cuda=job.like_cuda)
    with sandbox(job, shadows), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial.patch.apply(job.model)
        old = named_state(job.model)
        run = Run(ForwardTrace(shadows, old, job.weight_copies, counts=trial.counts), chance)
        try:
            _step(job, call, trial, run, {name: value.detach() for name, value in old.items()})
        except (UsageError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            run.error = error.with_traceback(None)  # Its frames hold the step's memory.
        run.warnings = tuple(dict.fromkeys(f"PyTorch warns: {each.message}" for each in caught))
        run.warnings += tuple(run.forward.warnings)
    return run


def is_sound_in_float32(job: DiagnosisJob, call: Arguments) -> bool:
    """Runs the model with no half, no autocast and no shadow. Its exceptions pass through."""
    shadows = Shadows(job.progress, follows=False)
    halves = [n for n, t in named_state(job.model).items() if t.dtype in autocasting.HALVES]
    with sandbox(job, shadows):
        Patch(widened=tuple(halves)).apply(job.model)
        args, kwargs = copied_inputs(call, widened=True)
        with shadows:
            output = _forward_of(job, Patch())(*args, **kwargs)
            loss = loss_of(job, job.loss_fn, output)
            if loss is None:
                floats = [result for result in _results(output) if result.is_floating_point()]
                return all(bool((result < torch.inf).all()) for result in floats)
            trained = [p for p in job.model.parameters() if p.requires_grad]
            if trained and loss.requires_grad:
                backward_into(loss.sum(), trained)
        gradients = [p.grad for p in trained if p.grad is not None and not p.grad.is_sparse]
        return all(bool(value.isfinite().all()) for value in (loss, *gradients))
