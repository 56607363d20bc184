"""What NVRTC, the real compiler, makes of the kernels. It needs no GPU."""

import itertools
import re
import subprocess
import sys

import pytest

import amptutor as flow
from amptutor.backends.cuda import describe_launches
from amptutor.backends.cuda.comparison import Case, reals
from amptutor.backends.cuda.launches import module_source
from amptutor.backends.cuda.maps import plan_gather
from amptutor.backends.cuda.planning import plan_commit, plan_kernel
from amptutor.backends.cuda.products import has_tensor_cores
from amptutor.formats.dtypes import bfloat16, boolean, float16, float32, int32, int64
from amptutor.kernels.primitives import Buffer
from tests.backends.cuda import cases
from tests.backends.cuda.launch_plans import accumulating_launch_plan, step_plan_of
from tests.backends.cuda.machine_code import CAPABILITIES, compile_for


def instructions(case, *, capability):
    description = describe_launches(case.launch_plan(), capability=capability)
    return compile_for(capability, source=description.source).sass[description.launches[0].name]


def assert_no_spills(selection, *, capability):
    launches = [
        launch
        for case in selection
        for kernel in case.launch_plan().kernels
        for launch in plan_kernel(kernel, lambda dtype: has_tensor_cores(capability, dtype))
    ]
    launches += plan_commit(accumulating_launch_plan())[0]
    launches.append(plan_gather((2, 3), (4, -8), int32.numpy, Buffer(6, boolean), Buffer(6, int64)))
    functions = {launch.function for launch in launches}
    spills = compile_for(capability, source=module_source(functions)).spills
    assert {f.name: spills[f.name] for f in functions} == {f.name: 0 for f in functions}


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_common_kernels_compile_without_spills(capability):
    assert_no_spills(cases.QUICK, capability=capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_all_kernels_compile_without_spills(capability):
    assert_no_spills(cases.SLOW + list(every_product()), capability=capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 6), (8, 9), (10, 0), (12, 0)], ids=str)
def test_common_kernels_compile_for_other_gpus(capability):
    assert_no_spills(cases.QUICK, capability=capability)


@pytest.mark.slow
def test_a_step_of_resnet_50_compiles_without_spills():
    launch_plan = step_plan_of(flow.models.ResNet50(), shape=(32, 3, 224, 224))
    for capability in CAPABILITIES:
        source = describe_launches(launch_plan, capability=capability).source
        assert set(compile_for(capability, source=source).spills.values()) == {0}


def every_product():
    """Each dtype, layout and alignment of the template, and matrices in the large tile."""
    for dtype, layout in itertools.product(cases.FLOATS, ("NN", "NT", "TN", "TT")):
        yield cases.matmul_case(dtype, 33, 136, 200, 40, layout=layout)
        for sizes in itertools.product((8, 9), repeat=3):
            yield cases.matmul_case(dtype, 1, *sizes, layout=layout)
    for dtype, channels in itertools.product(cases.FLOATS, itertools.product((8, 9), repeat=2)):
        for kernel in ((1, 1), (3, 3)):
            yield cases.convolution_case(
                dtype, channels=channels, size=(7, 7), kernel=kernel, stride=(2, 2)
            )


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((7, 5), float16, {"HMMA.1688.F32"}),
        ((7, 5), bfloat16, set()),
        ((8, 0), float16, {"HMMA.16816.F32"}),
        ((8, 0), bfloat16, {"HMMA.16816.F32.BF16"}),
        ((9, 0), float16, {"HMMA.16816.F32"}),
        ((9, 0), float32, set()),
    ],
    ids=str,
)
def test_half_products_use_tensor_cores(capability, dtype, expected):
    code = instructions(cases.matmul_case(dtype, 1, 64, 64, 64, layout="NN"), capability=capability)
    assert set(re.findall(r"HMMA[\w.]*", code)) == expected
    assert ("FFMA" in code) != bool(expected)
    assert "LDG.E.128" in code


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_a_contiguous_map_moves_128_bits_at_a_time_and_fuses_nothing(capability):
    case = Case(
        name="map",
        function=lambda x, y: [(x * y + x).stored(dtype=float16)],
        inputs=reals(float16, (4096,)) + reals(float32, (4096,)),
    )
    code = instructions(case, capability=capability)
    assert sorted(re.findall(r"(?:LDG|STG)\.E(?:\.\w*\d+)?", code)) == [
        *["LDG.E.128"] * 3,
        "STG.E.128",
    ]
    assert "FMUL" in code and "FFMA" not in code


def test_launches_can_be_described_without_cupy():
    code = """
import sys
sys.modules["cupy"] = None
from amptutor.backends.cuda import describe_launches
from tests.backends.cuda.launch_plans import accumulating_launch_plan
description = describe_launches(accumulating_launch_plan(size=4096), capability=(7, 5))
assert all(launch.source in description.source for launch in description.launches)
last = description.launches[-1]
print(last.name.partition("_")[0], last.grid, last.block)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "commit (1, 1) 256\n"
