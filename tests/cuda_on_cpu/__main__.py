"""Runs a script or a module as Python would, with CuPy on the emulated device."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from . import processes
from .emulated_gpu import install
from .emulator import capability_of


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.cuda_on_cpu",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | -c CODE) [ARGS]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--arch", default="sm_80", help="the device to emulate (default: sm_80)")
    parser.add_argument("--sanitize", action="store_true", help="run kernels under ASan and UBSan")
    parser.add_argument("--no-driver", action="store_true", help="act as if there were no driver")
    parser.add_argument("--wrong-mma", action="store_true", help="break the tensor cores")
    parser.add_argument("--reverse", action="store_true", help="run threads last to first")
    parser.add_argument("--gpus", type=int, default=1, help="the number of devices (default: 1)")
    parser.add_argument("--nccl", action="store_true", help="imitate NCCL over MPI")
    parser.add_argument("--memory-limit", type=int, metavar="BYTES", help="the device's memory")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("-c", dest="code", nargs=argparse.REMAINDER, help="run a string")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="run a file")
    options = parser.parse_args(arguments)
    # After -m or -c, argparse hands whatever follows a "--" to the positional.
    options.argv = (options.module or options.code or []) + options.script
    if not options.argv:
        parser.error("give a script, -m MODULE or -c CODE")
    if not (options.module or options.code or Path(options.argv[0]).exists()):
        parser.error(f"there is no script {options.argv[0]}")
    try:
        capability_of(options.arch)
    except ValueError as error:
        parser.error(str(error))
    return options


def _run(options: argparse.Namespace) -> None:
    target = options.argv[0]
    sys.argv = options.argv
    if options.module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif options.code:
        sys.argv[0] = "-c"
        exec(compile(target, "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.path.insert(0, str(Path(target).resolve().parent))
        runpy.run_path(target, run_name="__main__")


def main() -> None:
    options = _parse(sys.argv[1:])
    if processes.is_sanitized():
        processes.settle_sanitizers()
    elif options.sanitize:
        environment = processes.environment(sanitize=True)
        if os.getenv("LD_PRELOAD") == environment["LD_PRELOAD"]:
            sys.exit("The sanitizers did not load. Install g++'s libasan and libubsan.")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    device = install(arch=options.arch, nccl=options.nccl)
    device.settings.driver = not options.no_driver
    device.settings.count = options.gpus
    device.settings.wrong_mma = options.wrong_mma
    device.settings.reverse = options.reverse
    if options.memory_limit is not None:
        device.settings.memory_limit = options.memory_limit
    try:
        _run(options)
    finally:
        # A kernel that nothing waited for must still show its faults.
        device.timeline.finish_all()
        device.timeline.raise_fault()


if __name__ == "__main__":
    main()
