"""`amptutor bench`: the options, the table and the JSON file."""

import argparse
import dataclasses
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from amptutor.backends import get_backend
from amptutor.bench.comparisons import compare
from amptutor.bench.race import BenchmarkError, Result, has_pytorch, line_up, race, recipe_line_up
from amptutor.bench.workloads import MAXOUT_SHAPE, WORKLOADS
from amptutor.cuda import default_device
from amptutor.ranks.launching import THREAD_LIMITS, find_mpiexec
from amptutor.ranks.world import INSTALL_MPI
from amptutor.support.config import config
from amptutor.support.files import replacing
from amptutor.support.tables import format_table

_NAMES = (*WORKLOADS, "maxout", "watch", "diagnose")
_WITH_LINEAR_LAYERS = ("wide-mlp", "large-mlp", "transformer")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time our training step beside PyTorch's, in turns, on equal weights."
    parser.add_argument("--device", help="cpu or cuda; by default the GPU, if one works")
    parser.add_argument(
        "--model",
        action="append",
        choices=("resnet50", *_NAMES),
        metavar="M",
        help=f"{', '.join(_NAMES)}, or resnet50 for all its batches; may be repeated; default: all",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the figures to this file")
    parser.add_argument(
        "--threads", type=int, default=config.cpu_threads, help="on the CPU, for both sides"
    )
    parser.add_argument(
        "--kernels", choices=("auto", "numpy", "numba"), default="auto", help="config.cpu_kernels"
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    parser.add_argument(
        "--recipes",
        action="store_true",
        help="in place of PyTorch: our bfloat16 step alone, and under each low-precision recipe",
    )
    parser.add_argument("--rounds", type=int, default=9, help="timed turns for each contender")


def _title(name: str) -> str:
    if name == "watch":
        return "flow.pytorch.watch around a PyTorch loop, beside the same loop alone"
    if name == "diagnose":
        return "flow.pytorch.diagnose of google/flan-t5-small, beside a float32 step"
    if name == "maxout":
        return f"maxout of {list(MAXOUT_SHAPE)}, groups 2, forward"
    workload = WORKLOADS[name]
    return f"{workload.title}, batch {workload.shape[0]}" + " on each" * (workload.ranks > 1)


def _table(results: Sequence[Result]) -> str:
    rows = [
        (
            result.label,
            f"{result.median_seconds * 1e3:.4g}",
            "{:.4g} to {:.4g}".format(*(seconds * 1e3 for seconds in result.quartile_seconds)),
            f"{result.ratio:.2f}",
            f"{result.first_step_seconds:.2f}",
            "unknown" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:.0f}",
            result.description,
        )
        for result in results
    ]
    return format_table(
        ("", "median ms", "quartiles", "ratio", "first step s", "peak MiB", "on"), rows
    )


def _costs_in_pytorch(name: str, device: str, options: argparse.Namespace) -> list[Any] | str:
    """The figures, or why there are none."""
    if not has_pytorch(device):
        return "it needs PyTorch for this device."
    if name == "diagnose" and options.model is None:
        return "it downloads 310 MB. Ask for it with --model diagnose."
    if name == "diagnose" and importlib.util.find_spec("transformers") is None:
        return "it needs transformers. Run: pip install transformers"
    from amptutor.bench import watching

    if name == "diagnose":
        return watching.diagnosis(device)
    return watching.watching(device, options.threads, options.rounds)


def _figures_table(figures: Sequence[Any]) -> str:
    rows = []
    for what, value, unit, aim, detail in figures:
        measured = "not measured" if value is None else f"{value:.3g}{unit}"
        is_missed = None not in (value, aim) and value > aim
        limit = "" if aim is None else f"{aim}{unit}" + ", MISSED" * is_missed
        rows.append((what, measured, limit, detail))
    return format_table(("", "measured", "aim", ""), rows)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """For the contenders' processes: libraries read their thread limits when they are imported."""
    before = os.environ.copy()
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def run(options: argparse.Namespace) -> int:
    if options.threads < 1 or options.rounds < 2:
        print("amptutor: --threads must be at least 1, and --rounds at least 2.", file=sys.stderr)
        return 2
    backend = get_backend(options.device or default_device())
    wanted = options.model or (_WITH_LINEAR_LAYERS if options.recipes else _NAMES)
    names = [name for name in _NAMES if name in wanted or name.partition("-")[0] in wanted]
    if options.recipes and (others := [name for name in names if name not in WORKLOADS]):
        print(
            f"amptutor: --recipes needs a model to train, and {others[0]} is none.", file=sys.stderr
        )
        return 2
    report: dict[str, Any] = {"device": backend.describe(), "machine": platform.platform()}
    report |= {"threads": options.threads, "rounds": options.rounds}
    report |= {"workloads": {}, "comparisons": {}, "left_out": {}}
    print(f"On the {backend.describe()}, with {options.threads} CPU thread(s).")
    print("A half dtype means AMP for a model, and half tensors for maxout.")
    if options.recipes:
        print("A row's ratio is to the step with no recipe.")
    elif has_pytorch(backend.device):
        print("PyTorch has channels-last and fused SGD. A row's ratio is to its fastest row.")
    else:
        print("No PyTorch for this device is installed, so only our own steps are compared.")
    with ExitStack() as stack:
        # Opened first, so that a bad path fails before the long part.
        file = stack.enter_context(replacing(options.json)) if options.json else None
        stack.enter_context(_environment(dict.fromkeys(THREAD_LIMITS, str(options.threads))))
        status = 0
        for name in names:
            print(f"\n{_title(name)}", flush=True)
            if name in ("watch", "diagnose"):
                figures = _costs_in_pytorch(name, backend.device, options)
                if isinstance(figures, str):
                    print(f"Not run: {figures}")
                    status |= options.model is not None
                else:
                    print(_figures_table(figures), flush=True)
                    report["workloads"][name] = [figure._asdict() for figure in figures]
                continue
            has_ranks = name in WORKLOADS and WORKLOADS[name].ranks > 1
            if has_ranks and (find_mpiexec() is None or sys.platform == "win32"):
                print(f"Not run: it needs MPI, on Linux or macOS. {INSTALL_MPI}")
                status |= options.model is not None
                continue
            device = "cpu" if has_ranks else backend.device
            if device == "cpu" and name in WORKLOADS and WORKLOADS[name].needs_gpu:
                print("Not run: it needs a GPU.")
                status |= name in (options.model or ())
                continue
            entries = line_up(name, device, options.kernels, compiles=not options.no_compile)
            entries = recipe_line_up(options.kernels) if options.recipes else entries
            left_out: list[str] = []
            try:
                results = race(name, entries, device, options.rounds, left_out.append)
            except BenchmarkError as error:
                print(f"amptutor: {error}", file=sys.stderr)
                status = 1
                continue
            print(_table(results))
            report["comparisons"][name], report["left_out"][name] = compare(results), left_out
            for comparison, ratio in report["comparisons"][name].items():
                print(f"{ratio:.2f} = {comparison}", flush=True)
            for reason in left_out:
                print(f"Left out of these ratios: {reason.splitlines()[0]}", flush=True)
            report["workloads"][name] = [dataclasses.asdict(result) for result in results]
        if file is not None:
            file.write_text(json.dumps(report, indent=2) + "\n")
    return status
