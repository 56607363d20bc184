"""Checks that the contenders agree, then times them in turns, so that all meet the same noise."""

import importlib.util
import math
import multiprocessing
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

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
    ratio: float  # the median of this contender's time over the first one's in the same round
    peak_bytes: int | None  # on a CPU, how far the process's peak lies above that after imports


def has_pytorch(device: str) -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    return device == "cpu" or bool(importlib.import_module("torch").cuda.is_available())


def line_up(name: str, device: str, kernels: str) -> list[Contestant]:
    """The first entry is the one that the others are measured against."""
    ours = [Contestant("amptutor", dtype, kernels) for dtype in ("float32", "float16", "bfloat16")]
    if device == "cpu" and kernels == "auto" and has_numba() and name in ("mlp", "maxout"):
        # "auto" leaves such short programs to NumPy: for good, or until a training has run long.
        ours += [
            entry._replace(first_call=LONG_RUN)
            if name == "mlp"
            else entry._replace(kernels="numba")
            for entry in ours[:2]
        ]
    if name == "maxout":
        return [entry for entry in ours if entry.dtype != "bfloat16"]
    if not has_pytorch(device):
        return ours
    if device == "cpu":  # bfloat16 is what PyTorch's autocast uses there.
        return [Contestant("PyTorch", "float32"), Contestant("PyTorch", "bfloat16"), *ours]
    theirs = [
        Contestant("PyTorch", d, captured=c) for c in (False, True) for d in ("float32", "float16")
    ]
    return theirs + ours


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
    # From sm_80 on, PyTorch's float32 convolutions use TF32, which has only float16's digits.
    may_use_tf32 = device != "cpu" and entries[0].library == "PyTorch"
    least = _TOLERANCES["float16" if may_use_tf32 else "float32"]
    for entry, first in zip(entries, firsts, strict=True):
        tolerance = max(least, _TOLERANCES[entry.dtype])
        if not math.isclose(first.result, firsts[0].result, rel_tol=tolerance):
            raise BenchmarkError(
                f"{entry.label} computes {first.result}, but {entries[0].label} "
                f"{firsts[0].result}. Their times would not be comparable; run `amptutor doctor`."
            )


def race(name: str, entries: Sequence[Contestant], device: str, rounds: int) -> list[Result]:
    with ExitStack() as stack:
        pairs, firsts = [], []
        for entry in entries:  # One at a time, or they would compile against each other.
            pairs.append((stack.enter_context(_started(name, entry, device)), entry))
            firsts.append(_ask(*pairs[-1], None))
        check_agreement(entries, firsts, device)
        counts = [math.ceil(_TURN_SECONDS / _ask(*pair, 1)) for pair in pairs]
        times = [
            [_ask(*pair, n) for pair, n in zip(pairs, counts, strict=True)] for _ in range(rounds)
        ]
        peaks = [_ask(*pair, 0) for pair in pairs]
    results = []
    for i, (entry, first) in enumerate(zip(entries, firsts, strict=True)):
        low, median, high = statistics.quantiles([row[i] for row in times], method="inclusive")
        ratio = statistics.median(row[i] / row[0] for row in times)
        facts = (entry.label, first.description, first.result, first.seconds)
        results.append(Result(*facts, median, (low, high), ratio, peaks[i]))
    return results
