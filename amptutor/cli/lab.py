"""`amptutor lab`: give the learner their own copy of the tutorials, and open it in JupyterLab."""

import argparse
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from amptutor.cli.tutorial_copies import Refresh, refresh_copies

HOW_TO = "01_train_with_amp.ipynb"
_DEFAULT_FOLDER = "amptutor-tutorials"


def describe(parser: argparse.ArgumentParser) -> None:
    """Write the subcommand's help."""
    parser.usage = "amptutor lab [DIR] [JUPYTER OPTIONS]"
    parser.description = (
        "Copy the tutorials to DIR, and open them in JupyterLab. Copies that you have edited are "
        "kept, and the others are updated. Other options, such as --port 9000 or --no-browser, go "
        "to Jupyter."
    )
    parser.add_argument("DIR", nargs="?", help=f"your copy's folder (default: {_DEFAULT_FOLDER})")


def run(arguments: Sequence[str]) -> int:
    """Copy the tutorials and serve them until JupyterLab is shut down."""
    from jupyter_server import serverapp
    from jupyterlab.labapp import LabApp

    name, options = split_arguments(arguments, switches={*serverapp.flags, *LabApp.flags})
    try:
        folder = Path(name).expanduser().resolve()
    except RuntimeError as error:
        raise OSError(f"Cannot find the folder {name}: {error} Give its full path.") from error
    try:
        refresh = refresh_copies(find_tutorials(), folder)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise OSError(
            f"Cannot copy the tutorials to {folder} ({error.strerror}). "
            "Name a folder that you can write to: amptutor lab DIR"
        ) from error
    print(f"Your copy of the tutorials is in {folder}")
    _report(refresh)

    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        # Containers often have no other user, and Jupyter would refuse to start.
        print("You are root, so the notebooks will run as root too.")
        options.append("--allow-root")
    print("Choose Run > Run All Cells there. Press Ctrl+C here to stop.", flush=True)
    ours = [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{HOW_TO}"]
    LabApp.launch_instance(argv=[*ours, *options])  # type: ignore[no-untyped-call]
    return 0


def _report(refresh: Refresh) -> None:
    for path in refresh.updated:
        print(f"  Updated {path}, which you had not edited.")
    for path in refresh.edited:
        print(f"  Kept your {path}. Rename or delete it to get the original again.")
    for path in refresh.outdated:
        print(f"  Kept your {path}. There is a newer version: rename or delete yours to get it.")


def split_arguments(arguments: Sequence[str], switches: Collection[str]) -> tuple[str, list[str]]:
    """The folder, and the options for Jupyter. `switches` are those that take no value."""
    folders, options = [], []
    value_follows = False
    for argument in arguments:
        is_option = argument.startswith("-")
        if is_option or value_follows:
            options.append(argument)
        else:
            folders.append(argument)
        value_follows = is_option and "=" not in argument and argument.lstrip("-") not in switches
    if len(folders) > 1:
        raise SystemExit(f"amptutor lab: expected one folder, got {' and '.join(folders)}")
    return folders[0] if folders else _DEFAULT_FOLDER, options


def find_tutorials() -> Path:
    """The original tutorials: inside the package when it is installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "tutorials", package.parent / "tutorials"):
        if (folder / HOW_TO).is_file():
            return folder
    raise FileNotFoundError(f"The tutorials are missing from {package}. Install amptutor again.")
