"""Options and fixtures for the whole suite."""

import gc
import os

import pytest

import amptutor as flow


def pytest_addoption(parser):
    parser.addoption("--kernels", default="auto", help="config.cpu_kernels for the whole run")
    parser.addoption("--device", default="cpu", help="where the op and graph tests run")


def pytest_collection_finish():
    """Else each full garbage collection walks all of PyTorch and every test's parameters."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def seeded(request):
    flow.config.cpu_kernels = request.config.getoption("--kernels")
    flow.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, only a test that needs real GPU hardware may skip."""
    report = yield
    is_forbidden = os.environ.get("CI") and not item.get_closest_marker("gpu")
    if report.skipped and is_forbidden and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report
