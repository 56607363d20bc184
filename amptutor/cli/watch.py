"""`amptutor watch`: runs a PyTorch script as Python would, inside `flow.pytorch.watch`."""

import argparse
import contextlib
import importlib.abc
import importlib.util
import os
import runpy
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from amptutor.pytorch.watching import watch
from amptutor.support.files import replacing

if TYPE_CHECKING:
    from amptutor.pytorch.watching.run import WatchedRun


def describe(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a PyTorch script unchanged, and write report.html and steps.csv."
    parser.add_argument("--out", default="amptutor-watch", metavar="DIR", help="for the two files")
    parser.add_argument("--every", type=int, metavar="N", help="sample ranges every N steps")
    # One positional for both, or argparse would drop a `--` that is the script's.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def _say(text: str) -> None:
    print(f"amptutor: {text}", file=sys.stderr)  # The standard output is the script's alone.


def run(options: argparse.Namespace) -> int:
    arguments = options.script[options.script[:1] == ["--"] :]
    if problem := _problem(arguments, options.every):
        _say(problem)
        return 2
    folder = Path(options.out).resolve()  # The script may change directory.
    if (rank := os.environ.get("RANK", "0")).isdigit() and int(rank):
        folder /= f"rank-{rank}"
    folder.mkdir(parents=True, exist_ok=True)
    runs: list[WatchedRun] = []
    process = os.getpid()
    with tempfile.TemporaryFile(dir=folder) as archive:
        with contextlib.ExitStack() as stack:

            def start() -> None:
                runs.append(stack.enter_context(watch(every=options.every)))
                runs[0]._archive = archive
                runs[0]._announce = _say  # The script may ignore warnings, or make them errors.

            with _once_torch_is_imported(start), _ending_on_sigterm():
                status, ending = _execute(arguments)
        if os.getpid() == process:  # and not a child that the script forked
            _write(runs[0] if runs else watch(), folder, " ".join(arguments), ending)
    return status


def _problem(arguments: list[str], every: int | None) -> str | None:
    if not arguments:
        return "watch needs a script: amptutor watch [--out DIR] SCRIPT [ARGS]"
    if not os.path.exists(arguments[0]):
        return (
            f"There is no file {arguments[0]!r}. Give the script's path, with no `python` before."
        )
    if every is not None and every < 1:
        return f"--every must be at least 1, but got {every}."
    if importlib.util.find_spec("torch") is None:
        return 'watch needs PyTorch. Install the extra: pip install "amptutor[torch]"'
    return None


@contextlib.contextmanager
def _once_torch_is_imported(start: Callable[[], None]) -> Iterator[None]:
    """Not before: a script may set OMP_NUM_THREADS and the like, which PyTorch reads on import."""

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
            if name != "torch":
                return None
            others = (finder for finder in sys.meta_path if finder is not self)
            spec: Any = next(filter(None, (f.find_spec(name, path) for f in others)), None)
            execute = spec.loader.exec_module

            def execute_and_start(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                start()

            spec.loader.exec_module = execute_and_start
            return spec

    if "torch" in sys.modules:
        start()
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """A job scheduler ends a run with it, and the report is still wanted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process = os.getpid()

    def end(number: int, frame: object) -> None:
        if os.getpid() == process:
            raise SystemExit(128 + number)
        signal.signal(number, signal.SIG_DFL)  # A forked worker ends as it would have.
        os.kill(os.getpid(), number)

    earlier = signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _execute(arguments: list[str]) -> tuple[int, str | None]:
    """The exit status that Python would give, and a sentence if the script did not end well."""
    script = os.path.abspath(arguments[0])
    argv, path = sys.argv, sys.path.copy()
    sys.argv = arguments.copy()
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
        return status, f"The script exited with status {status}." if status else None
    except BaseException as error:
        error = error.with_traceback(_from_script_on(error.__traceback__, script))
        sys.excepthook(type(error), error, error.__traceback__)
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT, "The script was interrupted."
        return 1, f"The script raised {''.join(traceback.format_exception_only(error)).strip()}"
    finally:
        sys.argv = argv
        sys.path[:0] = path[:1]  # The script's own folder stays: its model may import lazily.
        sys.stdout.flush()
    return 0, None


def _from_script_on(frames: TracebackType | None, script: str) -> TracebackType | None:
    while frames is not None and not frames.tb_frame.f_code.co_filename.startswith(script):
        frames = frames.tb_next
    return frames


def _write(run: "WatchedRun", folder: Path, title: str, ending: str | None) -> None:
    """The curves come first, so that they are there if the diagnosis is interrupted."""

    def write_page(diagnosis: Any) -> None:
        with replacing(folder / "report.html") as file:
            file.write_text(run._page(title, diagnosis, ending), encoding="utf-8")

    run.to_csv(folder / "steps.csv")
    write_page("The diagnosis was interrupted.")
    try:
        report = run.diagnose()
        outcome = f"The diagnosis is {report.verdict}"
        outcome += f", at {report.culprit.name}." if report.culprit else "."
        write_page(report)
    except KeyboardInterrupt:
        outcome = "The diagnosis was interrupted."
    except Exception as error:  # The exit status must stay the script's.
        outcome = f"There is no diagnosis. {type(error).__name__}: {error}"
        write_page(outcome)
    alerts = len(run.alerts)
    _say(f"{run._totals()[0]:,} steps, {alerts} alert{'s' * (alerts != 1)}. {outcome}")
    _say(f"Wrote {folder / 'report.html'} and steps.csv.")
