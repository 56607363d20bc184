"""PyTorch's side of each comparison: the very same `forward` code, on PyTorch's layers."""

import builtins
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from amptutor import distributed, models, nn
from amptutor.bench.contenders import Contender
from amptutor.bench.workloads import LOSS_SCALE, MOMENTUM, RATE, Workload, loss_function


def _layer(ours: nn.Module) -> Any:
    """Our layers have PyTorch's names, and keep their arguments as attributes."""
    kind = getattr(torch.nn, type(ours).__name__)
    names = [name for name in inspect.signature(kind).parameters if hasattr(ours, name)]
    arguments = {name: getattr(ours, name) for name in names}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return kind(**arguments)


@functools.cache
def _with_pytorchs_nn(name: str) -> types.ModuleType:
    """A copy of a module. `torch.compile` looks a function's globals up by their module's name."""
    copy = types.ModuleType(f"{name.replace('.', '_')}_on_pytorch")
    own = {key: value for key, value in vars(sys.modules[name]).items() if key[:2] != "__"}
    vars(copy).update(own, nn=torch.nn, __builtins__=vars(builtins))
    sys.modules[copy.__name__] = copy
    return copy


def _counterpart(ours: nn.Module) -> Any:
    children = {name: _counterpart(child) for name, child in ours.named_children()}
    if isinstance(ours, models.MLP):
        counterpart = torch.nn.Sequential()
        for name, layer in children.items():
            if len(counterpart):
                counterpart.add_module(f"before_{name}", torch.nn.ReLU())
            counterpart.add_module(name, layer)
        return counterpart
    if isinstance(ours, nn.Sequential):
        return torch.nn.Sequential(*children.values())
    if type(ours).__module__.startswith("amptutor.layers"):
        return _layer(ours)
    code = type(ours).forward
    names = vars(_with_pytorchs_nn(code.__module__))
    forward = types.FunctionType(code.__code__, names, argdefs=code.__defaults__)
    counterpart = type(type(ours).__name__, (torch.nn.Module,), {"forward": forward})()
    for name, value in (vars(ours) | children).items():
        if isinstance(value, nn.Parameter):
            value = torch.nn.Parameter(torch.empty(value.shape))
        if not name.startswith("_"):
            setattr(counterpart, name, value)
    return counterpart


def copy_model(ours: nn.Module) -> Any:
    counterpart = _counterpart(ours)
    counterpart.load_state_dict(
        {key: torch.from_numpy(v.numpy()) for key, v in ours.state_dict().items()}
    )
    return counterpart


def join_ranks(store: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rank, size = distributed.rank(), distributed.world_size()
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def training(
    workload: Workload, *, half: str | None, captured: bool, device: str, compiled: bool = False
) -> Contender:
    ours, *batch = workload.set_up()
    model, kind = copy_model(ours).to(device), torch.device(device).type
    x, y = (torch.from_numpy(array).to(device) for array in batch)
    if any(isinstance(module, torch.nn.Conv2d) for module in model.modules()):
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    if workload.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if kind == "cuda":
        torch.cuda.set_device(x.device)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")  # TF32, as its convolutions use by default
    sgd = torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM, fused=True)
    scaler = torch.amp.GradScaler(kind, init_scale=LOSS_SCALE) if half == "float16" else None
    loss_of = loss_function(torch.nn.functional)

    def forward(x: Any, y: Any) -> Any:
        if half is None:
            return loss_of(model(x), y)
        # A capture cannot hold the cache of casts, and no weight here is used twice.
        with torch.autocast(kind, getattr(torch, half), cache_enabled=False):
            return loss_of(model(x), y)

    run_forward = torch.compile(forward) if compiled else forward

    def forget_peak() -> None:
        if kind == "cuda":  # cuDNN's search for algorithms takes far more than a step does.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def step() -> Any:
        sgd.zero_grad()
        loss = run_forward(x, y)
        if scaler is None:
            loss.backward()
            sgd.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(sgd)
            scaler.update()
        return loss.detach()

    return Contender(
        _capturing(step) if captured else step,
        lambda: f"PyTorch {torch.__version__}" + ", DDP on gloo" * (workload.ranks > 1),
        lambda: torch.cuda.max_memory_reserved() if kind == "cuda" else None,
        forget_peak,
    )


def _capturing(step: Callable[[], Any]) -> Callable[[], Any]:
    """The first call warms up, captures and returns the first loss. Later calls replay."""
    graph = torch.cuda.CUDAGraph()
    losses: list[Any] = []

    def replay() -> Any:
        if losses:
            graph.replay()
            return losses[0]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first, *_ = [step() for _ in range(3)]
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            losses.append(step())
        return first

    return replay
