"""Machines that lack a driver or CuPy. on_device/test_emulated_gpu_only.py has the rest."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from amptutor.backends.cuda import discovery
from amptutor.support.errors import DeviceError


class FakeDriver:
    def __init__(self, *, version, status=0):
        self.version, self.status = version, status

    def cuDriverGetVersion(self, pointer):
        pointer._obj.value = self.version

    def cuInit(self, flags):
        return self.status


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    monkeypatch.setattr(discovery, "installed_cupys", list)


@pytest.mark.parametrize(
    ("driver", "has_gpu", "message"),
    [
        (None, False, "no NVIDIA driver.*CuPy is missing too"),
        (FakeDriver(version=12040, status=100), False, "sees no GPU"),
        (FakeDriver(version=11080), True, r"supports CUDA 11\.8.* Update the driver"),
        (FakeDriver(version=12040), True, r"CuPy is not installed.*amptutor\[cuda12\]"),
        (FakeDriver(version=13000), True, r"CuPy is not installed.*amptutor\[cuda13\]"),
    ],
)
def test_the_cause_and_the_cure_are_named(without_cupy, monkeypatch, driver, has_gpu, message):
    monkeypatch.setattr(discovery, "_driver_library", lambda: driver)
    with pytest.raises(DeviceError, match=message) as caught:
        discovery.find_gpu(index=0)
    assert isinstance(caught.value, discovery.NoGpuError) != has_gpu


@pytest.mark.parametrize(
    ("builds", "driver", "start", "end"),
    [
        (["cupy-cuda12x"], 13000, "pip install --upgrade", " cupy-cuda12x"),
        (["cupy-cuda13x"], 13010, "pip install --upgrade", " cupy-cuda13x"),
        (["cupy-cuda13x"], 12040, "pip uninstall -y cupy-cuda13x && ", '[cuda12]"'),
        (["cupy-cuda11x"], 13000, "pip uninstall -y cupy-cuda11x && ", '[cuda13]"'),
        (["cupy", "cupy-cuda12x"], 12040, "pip uninstall -y cupy cupy-cuda12x && ", '[cuda12]"'),
    ],
)
def test_no_advice_adds_a_second_cupy(monkeypatch, tmp_path, builds, driver, start, end):
    for name in [*builds, "cupy-xarray"]:
        (folder := tmp_path / f"{name.replace('-', '_')}-13.6.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 13.6.0\n")
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="13.6.0"))
    with monkeypatch.context() as patch, pytest.raises(DeviceError) as caught:
        patch.setattr(sys, "path", [str(tmp_path)])
        discovery.import_cupy(driver)
    command = str(caught.value).partition("Run: ")[2]
    assert command.startswith(start) and command.endswith(end)


def test_without_a_driver_the_default_device_is_silent_and_spares_cupy():
    code = """
import sys
from amptutor import cuda
from amptutor.backends.cuda import discovery
discovery._driver_library = lambda: None
print(cuda.default_device(), cuda.is_available(), "cupy" in sys.modules)
"""
    child = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], capture_output=True, text=True
    )
    assert (child.stdout, child.stderr) == ("cpu False False\n", "")
