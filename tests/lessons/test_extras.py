"""The cell that installs a missing extra. The installer here is a script, and fetches nothing."""

import sys

import pytest

from amptutor.lessons import extras

WRITES_MODULES = "import sys; [open(f'{name}.py', 'w').close() for name in sys.argv[1:]]"


@pytest.fixture
def installer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda code: monkeypatch.setattr(
        extras, "_installer", lambda: [sys.executable, "-c", code]
    )


def test_only_what_is_missing_is_installed_and_only_once(installer, tmp_path, capsys):
    installer(WRITES_MODULES)
    for _ in range(2):
        extras.install_missing("numpy", "an_extra")
    assert [path.name for path in tmp_path.glob("*.py")] == ["an_extra.py"]
    assert capsys.readouterr().out.count("Installing an_extra.") == 1


def test_a_failure_shows_its_reason_and_no_traceback(installer):
    installer("raise SystemExit('No space left on device')")
    with pytest.raises(extras.NotInstalled) as caught:
        extras.install_missing("an_extra")
    shown = caught.value._render_traceback_()
    assert "No space left on device" in shown and shown[-1].endswith(" an_extra")


def test_a_package_that_stays_out_of_sight_asks_for_a_restart(installer):
    installer("pass")
    with pytest.raises(extras.NotInstalled, match="Restart the kernel"):
        extras.install_missing("an_extra")


@pytest.mark.parametrize("has_mpi", [True, False])
def test_mpich_is_installed_only_where_there_is_no_mpi(installer, tmp_path, monkeypatch, has_mpi):
    installer(WRITES_MODULES)
    mpich = tmp_path / "mpich.py"
    monkeypatch.setattr(extras, "find_mpiexec", lambda: has_mpi or mpich.exists() or None)
    extras.install_mpi()
    assert mpich.exists() != has_mpi


def test_an_environment_without_pip_uses_uv(monkeypatch):
    assert extras._installer()[:3] == [sys.executable, "-m", "pip"]
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(extras.shutil, "which", lambda name: name)
    assert extras._installer() == ["uv", "pip", "install", "--python", sys.executable]
