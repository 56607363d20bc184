"""Checks that the contenders agree, then times them in turns, so that all meet the same noise."""

import importlib.util
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from amptutor.amp.recipes.presets import PRESETS
from amptutor.bench import ranks
from amptutor.bench.worker import Contestant, FirstStep, serve
from amptutor.bench.workloads import WORKLOADS
from amptutor.runtime.compiled_step import LONG_RUN
from amptutor.support.config import has_numba

_TURN_SECONDS = 0.1
# OpenBLAS's and OpenMP's threads spin for a while after their work, and would slow the next turn.
_REST_SECONDS = 0.15
# How far a first loss may lie from the float32 one, as a share of it.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 1e-1}
_RECIPE_TOLERANCE = 0.2


class BenchmarkError(RuntimeError):
    """A contender failed, or computed something else than the others."""


@dataclass(frozen=True)
class Result:
    label: str
    description: str
    first_loss: float
    first_step_seconds: float  # with tracing and compiling, or loading from the kernel cache
    median_seconds: float
    quartile_seconds: tuple[float, float]
    # The median over the rounds of its time over that of PyTorch's fastest, or else of the first.
    ratio: float
    peak_bytes: int | None  # after the first step; on a CPU, above the process's size after imports
    library: str
    dtype: str
    note: str  # its settings, as in the label
    seconds: tuple[float, ...]  # of a step, in each round


def has_pytorch(device: str) -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    return device == "cpu" or bool(importlib.import_module("torch").cuda.is_available())


def _pytorchs(device: str, *, compiles: bool) -> list[Contestant]:
    dtypes, captures = ["float32", "bfloat16"], [False]  # A CPU's autocast is for bfloat16.
    if device != "cpu":
        cuda = importlib.import_module("torch").cuda
        has_bfloat16 = cuda.get_device_capability(device) >= (8, 0)
        dtypes, captures = ["float32", "float16", *["bfloat16"] * has_bfloat16], [False, True]
    entries = [Contestant("PyTorch", d, captured=c) for c in captures for d in dtypes]
    # On a GPU the compiled step is captured too, which is all that "reduce-overhead" would do.
    best = [Contestant("PyTorch", d, captured=captures[-1], compiled=True) for d in dtypes]
    return entries + best * compiles


def line_up(name: str, device: str, kernels: str, *, compiles: bool = True) -> list[Contestant]:
    """The first entry is the one whose first loss the others must agree with."""
    ours = [Contestant("amptutor", dtype, kernels) for dtype in ("float32", "float16", "bfloat16")]
    if device == "cpu" and kernels == "auto" and has_numba() and name in ("mlp", "maxout"):
        # "auto" leaves such short programs to NumPy: for good, or until a training has run long.
        ours += [
            entry._replace(first_call=LONG_RUN)
            if name == "mlp"
            else entry._replace(kernels="numba")
            for entry in ours
        ]
    if name == "maxout":
        return [entry for entry in ours if entry.dtype != "bfloat16"]
    return _pytorchs(device, compiles=compiles) + ours if has_pytorch(device) else ours


def recipe_line_up(kernels: str) -> list[Contestant]:
    """Our bfloat16 step, alone and under each preset. TF32 is for float32 layers."""
    plain = Contestant(
        "amptutor", "bfloat16", "numba" if kernels == "auto" and has_numba() else kernels
    )
    dtypes = {name: "float32" if name == "tf32" else "bfloat16" for name in PRESETS}
    return [plain, *(plain._replace(dtype=d, recipe=name) for name, d in dtypes.items())]


@contextmanager
def _started(name: str, entry: Contestant, device: str) -> Iterator[Connection | ranks.Ranks]:
    if name in WORKLOADS and WORKLOADS[name].ranks > 1:
        with ranks.started(name, entry, WORKLOADS[name].ranks) as group:
            yield group
        return
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, name, entry, device))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def _ask(connection: Connection | ranks.Ranks, entry: Contestant, count: int | None) -> Any:
    try:
        if count is not None:
            time.sleep(_REST_SECONDS)
            connection.send(count)
        answer = connection.recv()
    except (EOFError, OSError):
        answer = RuntimeError("its process ended, perhaps for want of memory")
    if isinstance(answer, Exception):
        raise BenchmarkError(f"{entry.label} failed: {answer}")
    return answer


def check_agreement(
    entries: Sequence[Contestant], firsts: Sequence[FirstStep], device: str
) -> None:
    # From sm_80 on, PyTorch's float32 uses TF32, which has only float16's digits.
    may_use_tf32 = device != "cpu" and entries[0].library == "PyTorch"
    # Where float32 ran out of memory, the first entry is a half one.
    least = max(
        _TOLERANCES[d] for d in (entries[0].dtype, "float16" if may_use_tf32 else "float32")
    )
    for entry, first in zip(entries, firsts, strict=True):
        tolerance = _RECIPE_TOLERANCE if entry.recipe else max(least, _TOLERANCES[entry.dtype])
        if not math.isclose(first.result, firsts[0].result, rel_tol=tolerance):
            raise BenchmarkError(
                f"{entry.label} computes {first.result}, but {entries[0].label} "
                f"{firsts[0].result}. Their times would not be comparable; run `amptutor doctor`."
            )


class _Run(NamedTuple):
    entry: Contestant
    first: FirstStep
    seconds: tuple[float, ...]
    peak_bytes: int | None


def _heat(
    name: str,
    entries: Sequence[Contestant],
    device: str,
    rounds: int,
    excuse: Callable[[Contestant, BenchmarkError], None],
) -> list[_Run]:
    with ExitStack() as stack:
        pairs, firsts = [], []
        for entry in entries:  # One at a time, or they would compile against each other.
            connection = stack.enter_context(_started(name, entry, device))
            try:
                firsts.append(_ask(connection, entry, None))
                pairs.append((connection, entry))
            except BenchmarkError as error:
                excuse(entry, error)
        counts = [math.ceil(_TURN_SECONDS / _ask(*pair, 1)) for pair in pairs]
        times = [
            [_ask(*pair, n) for pair, n in zip(pairs, counts, strict=True)] for _ in range(rounds)
        ]
        return [
            _Run(pair[1], firsts[i], tuple(row[i] for row in times), _ask(*pair, 0))
            for i, pair in enumerate(pairs)
        ]


def race(
    name: str,
    entries: Sequence[Contestant],
    device: str,
    rounds: int,
    left_out: Callable[[str], None] | None = None,
) -> list[Result]:
    """`left_out` hears why a contender has no row: it may lack a C++ compiler, or GPU memory."""
    is_large = name in WORKLOADS and WORKLOADS[name].needs_gpu

    def excuse(entry: Contestant, error: BenchmarkError) -> None:
        if left_out is None or not (entry.compiled or is_large):
            raise error
        left_out(str(error))

    heats = [[entry] for entry in entries] if is_large else [list(entries)]
    runs = [run for heat in heats for run in _heat(name, heat, device, rounds, excuse)]
    if not runs:
        raise BenchmarkError("No contender could run.")
    check_agreement([run.entry for run in runs], [run.first for run in runs], device)
    theirs = [run.seconds for run in runs if run.entry.library == "PyTorch"]
    reference = min(theirs, key=statistics.median, default=runs[0].seconds)
    results = []
    for entry, first, seconds, peak in runs:
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        ratio = statistics.median(a / b for a, b in zip(seconds, reference, strict=True))
        facts = (entry.label, first.description, first.result, first.seconds)
        kind = (entry.library, entry.dtype, entry.note)
        results.append(Result(*facts, median, (low, high), ratio, peak, *kind, seconds))
    return results
