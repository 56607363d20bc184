"""What `flow.pytorch.watch` and `flow.pytorch.diagnose` cost the user's own PyTorch."""

import contextlib
import gc
import multiprocessing
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

from amptutor import pytorch
from amptutor.bench.worker import _resident_peak

REAL_MODEL = "google/flan-t5-small"
_TURN, _TURNS_IN_A_ROUND = 5, 10  # A round has 50 steps, of which one is sampled.


class Figure(NamedTuple):
    what: str
    value: float | None  # None if it cannot be measured here
    unit: str
    aim: float | None
    detail: str


def _transformer(width: int, layers: int) -> Any:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.Sequential(
        nn.TransformerEncoder(layer, layers), nn.Flatten(), nn.Linear(16 * width, 10)
    )


def _cnn() -> Any:
    blocks = [(nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for n in (3, 32, 32)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


class _Workload(NamedTuple):
    title: str
    make: Callable[[], Any]
    shape: tuple[int, ...]  # of a batch
    dtype: Any


_WORKLOADS = (
    _Workload(
        "transformer, float16, scaled", lambda: _transformer(64, 2), (6, 16, 64), torch.float16
    ),
    _Workload("transformer, bfloat16", lambda: _transformer(128, 4), (16, 16, 128), torch.bfloat16),
    _Workload("CNN, bfloat16", _cnn, (32, 3, 32, 32), torch.bfloat16),
)
_TINY = _Workload("", lambda: nn.Linear(8, 10), (4, 8), torch.float16)


class _Training:
    def __init__(self, workload: _Workload, device: str, *, is_watched: bool) -> None:
        torch.manual_seed(0)
        self.model, self.device, self.dtype = workload.make().to(device), device, workload.dtype
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=self.dtype == torch.float16)
        self.x = torch.randn(workload.shape, device=device)
        self.y = torch.randint(10, workload.shape[:1], device=device)
        self.watching: Any = contextlib.nullcontext()
        if is_watched:
            self.watching = pytorch.watch(self.model, self.optimizer, self.scaler)

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.optimizer.zero_grad()
            with torch.autocast(self.device, dtype=self.dtype):
                loss = nn.functional.cross_entropy(self.model(self.x), self.y)
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def seconds(self, count: int) -> float:
        with self.watching:
            start = _clock(self.device)
            self.steps(count)
            return _clock(self.device) - start


def _clock(device: str) -> float:
    """With one CPU thread, processor time: it leaves out what else the machine is doing."""
    if device == "cuda":
        torch.cuda.synchronize()
    is_alone = device == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if is_alone else time.perf_counter()


def _overhead(workload: _Workload, device: str, rounds: int) -> Figure:
    pair = [_Training(workload, device, is_watched=is_watched) for is_watched in (False, True)]
    for training in pair:
        training.seconds(65)  # The first steps are sampled more often.
    ratios, step_seconds = [], []
    for _ in range(rounds):
        turns = [[each.seconds(_TURN) for each in pair] for _ in range(_TURNS_IN_A_ROUND)]
        plain, watched = map(sum, zip(*turns, strict=True))
        ratios.append(100 * (watched / plain - 1))
        step_seconds.append(plain / _TURN / _TURNS_IN_A_ROUND)
    if not all(map(torch.equal, *(each.model.parameters() for each in pair))) and device == "cpu":
        raise RuntimeError(f"Watching changed the training of the {workload.title}.")
    step = statistics.median(step_seconds)
    detail = f"of {step * 1e3:.3g} ms; rounds from {min(ratios):.1f} to {max(ratios):.1f}"
    aim = 5 if step >= 0.02 else None
    return Figure(f"time: {workload.title}", statistics.median(ratios), "%", aim, detail)


def _synchronizations(device: str) -> Figure:
    what = "synchronizations added to an unsampled step"
    if device != "cuda":
        return Figure(what, None, "", 0, "needs a GPU")
    counts = []
    for is_watched in (False, True):
        training = _Training(_WORKLOADS[0], device, is_watched=is_watched)
        with training.watching, warnings.catch_warnings(record=True, action="always") as caught:
            training.steps(67)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                training.steps(20)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
    return Figure(what, (counts[1] - counts[0]) / 20, "", 0, "by torch.cuda.set_sync_debug_mode")


def _growth(device: str) -> list[Figure]:
    def measure() -> tuple[int, int]:
        training.steps(count)
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(tensor.nbytes for tensor in tensors), tracemalloc.get_traced_memory()[0]

    training, count = _Training(_TINY, device, is_watched=True), 1000
    tracemalloc.start()
    try:
        with training.watching:
            earlier, later = measure(), measure()
    finally:
        tracemalloc.stop()
    tensors, objects = ((new - old) / count for old, new in zip(earlier, later, strict=True))
    return [
        Figure("growth of tensors", tensors, " bytes a step", 0, f"steps {count} to {2 * count}"),
        Figure("growth of all else", objects, " bytes a step", None, "a row is 65, to a million"),
    ]


def watching(device: str, threads: int, rounds: int) -> list[Figure]:
    torch.set_num_threads(threads)
    times = [_overhead(workload, device, rounds) for workload in _WORKLOADS]
    return [*times, _synchronizations(device), *_growth(device)]


def _one_step(device: str, backward: bool, is_diagnosis: bool) -> tuple[float, int, str]:
    """In a process of its own: the seconds, the peak bytes with the weights, and the verdict."""
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    load, diagnose = transformers.T5ForConditionalGeneration.from_pretrained, pytorch.diagnose
    after_imports = _resident_peak() or 0
    model = load(REAL_MODEL, dtype=torch.float32).to(device).eval()
    tokens = tokenizer("What is the capital of France?", text_target="Paris", return_tensors="pt")
    batch = {name: tensor.to(device) for name, tensor in tokens.items()} | {"use_cache": False}
    start, verdict = _clock(device), ""
    if is_diagnosis:
        report = diagnose(
            model, (), batch, backward=backward, loss_scale=64.0 if backward else None
        )
        verdict = f"{report.verdict}, {'with' if report.fix else 'with no'} fix"
    else:
        with torch.set_grad_enabled(backward):
            loss = model(**batch).loss
        if backward:
            loss.backward()
    seconds = _clock(device) - start
    on_host = (_resident_peak() or 0) - after_imports
    return seconds, torch.cuda.max_memory_allocated() if device == "cuda" else on_host, verdict


def diagnosis(device: str) -> list[Figure]:
    figures = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for backward, name in ((False, "forward"), (True, "forward and backward")):
            _, plain, _ = pool.submit(_one_step, device, backward, False).result()
            seconds, peak, verdict = pool.submit(_one_step, device, backward, True).result()
            sizes = f"{peak / 2**20:.0f} MiB over {plain / 2**20:.0f} MiB"
            figures += [
                Figure(f"time: {name}", seconds, " s", 30, verdict),
                Figure(f"memory: {name}", peak / plain if plain else None, "x", 3, sizes),
            ]
    return figures
