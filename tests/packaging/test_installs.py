"""Each way of installing, tried in a fresh environment far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from amptutor.cli.lab import HOW_TO
from tests.browser.jupyterlab import OFFLINE_FLAGS, private_environment, running_server

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("git") is None, reason="needs `git`"),
]


def without_checkout(environment):
    inherited = ("PYTHONPATH", "MAKEFLAGS", "MAKELEVEL", "VENV", "ARGS")
    return {name: value for name, value in environment.items() if name not in inherited}


def run(*command, cwd):
    environment = without_checkout(os.environ)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository with the working tree's files, as someone who cloned it would have them."""
    folder = tmp_path / "clone"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ["user.name=test", "user.email=test@localhost", "commit.gpgsign=false"]
    run("git", *(f for s in settings for f in ("-c", s)), "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture
def programs(tmp_path):
    """The folder of a fresh environment's programs."""
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    shutil.rmtree(tmp_path / "venv")  # Hundreds of megabytes.


def install(programs, *requirements, cwd):
    run(programs / "python", "-m", "pip", "install", "--no-compile", *requirements, cwd=cwd)


def assert_demo_runs(programs, home):
    output = run(programs / "amptutor", "demo", "--steps", "50", "--out", "out", cwd=home)
    assert "Test accuracy" in output
    files = sorted(path.name for path in (home / "out").iterdir())
    assert files == ["curves.png", "graph.svg", "steps.csv"]


def assert_serves_the_tutorials(command, clone):
    home = clone.parent
    environment = without_checkout(private_environment(home))
    with running_server(command, home=home, environment=environment) as server:
        served = {path.name for path in Path(server["root_dir"]).iterdir()}
    assert served >= {HOW_TO, *(path.name for path in (clone / "tutorials").glob("*.ipynb"))}


def assert_works_without_the_clone(programs, clone):
    home = clone.parent
    moved = clone.rename(home / "gone")
    assert_demo_runs(programs, home)
    assert_serves_the_tutorials(
        [programs / "amptutor", "lab", home / "mine", *OFFLINE_FLAGS], moved
    )
    # A widget reads its scripts and styles when it is imported.
    run(programs / "python", "-c", "from amptutor.widgets import *", cwd=home)
    assert run(programs / "amptutor", "--version", cwd=home).startswith("amptutor 0.")


def test_a_wheel(clone, programs, tmp_path):
    # By way of the source archive, which therefore must be complete too.
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install(programs, wheel, "--constraint", clone / "constraints.txt", cwd=tmp_path)
    assert_works_without_the_clone(programs, clone)


def test_a_git_url(clone, programs, tmp_path):
    pins = clone / "constraints.txt"
    install(programs, f"git+{clone.as_uri()}", "--constraint", pins, cwd=tmp_path)
    assert_works_without_the_clone(programs, clone)


def test_binders_files(clone, programs, tmp_path):
    # As repo2docker does it: from the root of the repository, and with no pins.
    install(programs, "--requirement", "binder/requirements.txt", cwd=clone)
    assert_works_without_the_clone(programs, clone)
    buttons_work = "import ipykernel; assert ipykernel.version_info >= (7, 4)"
    run(programs / "python", "-c", buttons_work, cwd=tmp_path)


@pytest.mark.skipif(shutil.which("make") is None, reason="needs `make`")
def test_make_lab_from_a_bare_clone(clone, tmp_path):
    options = ["-C", clone, f"PYTHON={sys.executable}", "CUDA="]
    run("make", *options, ".venv/has-base", cwd=tmp_path)  # It may outlast the wait for a server.
    assert_serves_the_tutorials(["make", *options, "lab", f"ARGS={' '.join(OFFLINE_FLAGS)}"], clone)
    programs = clone / ".venv" / "bin"
    assert_demo_runs(programs, tmp_path)
    assert "torch" not in run(programs / "python", "-m", "pip", "freeze", cwd=tmp_path)
    assert run("git", "status", "--porcelain", cwd=clone) == ""
    shutil.rmtree(clone / ".venv")
