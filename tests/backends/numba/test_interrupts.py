"""Ctrl+C while the first compilation is importing its tools."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from amptutor.support.interrupts import deferred_interrupts

SCRIPT = """
import signal, sys
import amptutor as flow

waiting = {"ml_dtypes._finfo", "llvmlite.binding.targets", "numba.core.decorators"}

class Interrupter:
    def find_spec(self, name, path=None, target=None):
        if name in waiting:
            waiting.remove(name)
            signal.raise_signal(signal.SIGINT)

class Double(flow.nn.Graph):
    def build(self, x):
        return x.bfloat16() * 2

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
flow.config.cpu_kernels = "numba"
graph = Double()
for _ in range(4):
    try:
        print(graph(flow.ones(1)).item())
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_each_interrupt_arrives_and_the_next_call_works(tmp_path):
    environment = os.environ | {"AMPTUTOR_CACHE_DIR": str(tmp_path)}
    child = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert child.stdout.split() == ["interrupted"] * 3 + ["2.0"], child.stderr


def test_the_handler_is_put_back_after_an_error():
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(ImportError), deferred_interrupts():
        raise ImportError
    assert signal.getsignal(signal.SIGINT) is before


def test_other_threads_pass_through():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(deferred_interrupts()(lambda: 1)).result() == 1
