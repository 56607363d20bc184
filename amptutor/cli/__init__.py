"""The `amptutor` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from amptutor.cli import bench, demo, doctor, lab, watch
from amptutor.support.errors import DeviceError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    try:
        # Jupyter's options are not ours to parse: argparse would take `--port 9000` for a folder.
        if arguments[:1] == ["lab"] and not {"-h", "--help"} & set(arguments):
            return lab.run(arguments[1:])
        options = parser.parse_args(arguments)
        if options.command == "watch":
            return watch.run(options)
        if options.command == "demo":
            return demo.run(options)
        if options.command == "bench":
            return bench.run(options)
        if options.command == "doctor":
            return doctor.run(options)
    except (DeviceError, OSError) as error:
        print(f"amptutor: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("amptutor: interrupted", file=sys.stderr)
        return 130
    if options.version:
        print("amptutor", metadata.version("amptutor"))
    else:
        parser.print_help()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="amptutor", description="Learn and debug automatic mixed precision."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    lab.describe(commands.add_parser("lab", help="open the tutorials in JupyterLab"))
    watch.describe(commands.add_parser("watch", help="watch and diagnose a PyTorch script"))
    demo.describe(commands.add_parser("demo", help="train on handwritten digits and save pictures"))
    bench.describe(commands.add_parser("bench", help="time training steps beside PyTorch's"))
    doctor.describe(commands.add_parser("doctor", help="check the installation and the GPU"))
    return parser
