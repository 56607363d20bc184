"""`amptutor doctor`: the options."""

import argparse


def describe(parser: argparse.ArgumentParser) -> None:
    parser.description = "Check the installation and the GPU, and say how to fix each lack."
    parser.add_argument(
        "--full",
        action="store_true",
        help="on a GPU, also check every matmul variant of the lessons, each model, the recipes "
        "and DLPack, and time two steps; this takes some minutes",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the findings to this file")
    # For the process that takes over after a fault has left the GPU unusable in this one.
    parser.add_argument("--resume-at", type=int, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    from amptutor import acceptance, doctor

    more_checks = acceptance.checks if options.full else None
    if options.resume_at is not None:
        return doctor.resume(options.resume_at, more_checks)
    if more_checks is None and options.json is None:
        return doctor.main()
    return doctor.main(more_checks, json_path=options.json)
