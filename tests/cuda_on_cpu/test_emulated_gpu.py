"""The command line, the caches and NVRTC. Each test has its own process, as CuPy needs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from . import cache, run
from .processes import environment

HERE = Path(__file__).parent
PYTEST = ("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider")
NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

FILL = """
import sys, cupy
from tests.cuda_on_cpu import installed_device

def fill(threads):
    code = 'extern "C" __global__ void fill(int* x) { x[threadIdx.x] = __CUDA_ARCH__; }'
    x = cupy.empty(5, dtype="int32")
    cupy.RawKernel(code, "fill")((1,), (threads,), (x,))
    return x.get()[-1]
"""


def output_of(*arguments, **options):
    child = run(*arguments, **options)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def test_cases_on_the_emulated_gpu():
    assert " passed" in output_of(*PYTEST, HERE / "emulated_gpu_cases.py", env=NO_PLUGINS)


def test_a_cached_cubin_finds_its_source_and_users_caches_stay_empty(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(FILL + "print(fill(5), installed_device().counts.compilations, sys.argv[1:])")
    theirs = tmp_path / "theirs"
    output_of(script, arch="sm_75", env={"CUPY_CACHE_DIR": str(theirs)})
    assert output_of(script, "--arch", "-m", arch="sm_75") == "750 0 ['--arch', '-m']\n"
    assert not theirs.exists()


def test_a_sanitized_pytest_run_reports_an_overrun_of_one_element(tmp_path):
    cases = tmp_path / "test_overrun.py"
    cases.write_text(
        FILL + "def test_sound(): assert fill(5) == 800\ndef test_overrun(): fill(6)\n"
    )
    child = run(*PYTEST, "-v", "-v", cases, sanitize=True, env=NO_PLUGINS)
    assert "test_sound PASSED" in child.stdout
    assert child.returncode != 0
    assert "heap-buffer-overflow" in child.stderr


def test_an_old_device_and_the_exit_status():
    code = "import cupy; raise SystemExit(int(cupy.cuda.Device().compute_capability))"
    assert run("-c", code, arch="sm_70").returncode == 70


@pytest.mark.slow
def test_a_notebook_kernel_runs_on_the_emulated_gpu(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv = [
        *(sys.executable, "-m", "tests.cuda_on_cpu", "--arch", "sm_75"),
        *("-m", "ipykernel_launcher", "-f", "{connection_file}"),
    ]
    manager.start_kernel(env=environment())
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive(
            FILL, user_expressions={"x": "int(fill(5))"}, timeout=120
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["user_expressions"]["x"]["data"]["text/plain"] == "750"


def test_portable_fibers():
    selection = ("-k", "shuffles or barrier or faults", HERE / "test_emulator.py")
    env = {**NO_PLUGINS, "CUDA_ON_CPU_PORTABLE_FIBERS": "1"}
    assert " passed" in output_of(*PYTEST, *selection, env=env)


def test_nvrtc_reports_spills_and_sass():
    code = '''
from tests.cuda_on_cpu import ARCHITECTURES, compile_with_nvrtc
source = """
extern "C" __global__ void copy(const float4* x, float4* y) { y[threadIdx.x] = x[threadIdx.x]; }
extern "C" __global__ void __maxnreg__(24) crowded(volatile float* x) {
  float held[48];
  #pragma unroll
  for (int i = 0; i < 48; i++) held[i] = x[i];
  #pragma unroll
  for (int i = 0; i < 48; i++) x[i] = held[47 - i];
}"""
for arch in ARCHITECTURES:
    compiled = compile_with_nvrtc(source, arch=arch)
    assert compiled.spills["copy"] == 0 < compiled.spills["crowded"], compiled.log
    assert compiled.registers["copy"] < compiled.registers["crowded"] <= 24
    assert "LDG.E.128" in compiled.sass["copy"] and "LDG.E.128" not in compiled.sass["crowded"]
    print(arch)
'''
    assert output_of("--no-driver", "-c", code).split() == ["sm_75", "sm_80", "sm_90"]


def test_an_entry_is_built_once_and_never_left_half_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_ON_CPU_CACHE", str(tmp_path))
    writes = []

    def fail(path):
        path.write_text("half")
        raise OSError("disk full")

    def write(path):
        writes.append(path)
        path.write_text("whole")

    with pytest.raises(OSError, match="disk full"):
        cache.cached_file("entry", write=fail)
    with ThreadPoolExecutor(max_workers=8) as pool:
        paths = list(pool.map(lambda _: cache.cached_file("entry", write=write), range(8)))
    assert (len(writes), {path.read_text() for path in paths}) == (1, {"whole"})
