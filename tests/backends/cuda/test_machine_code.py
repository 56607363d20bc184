"""The loop at the heart of every matmul and convolution, as the GPU would run it."""

import re

import pytest

import amptutor as flow
from amptutor.backends.cuda import describe_launches
from amptutor.backends.cuda.comparison import subnormals_case
from amptutor.formats.dtypes import bfloat16, float16
from amptutor.kernels.primitives import KernelGroup, Map, Reduce
from tests.backends.cuda import cases
from tests.backends.cuda.launch_plans import step_plan_of
from tests.backends.cuda.machine_code import (
    CAPABILITIES,
    compile_for,
    count,
    multiplying_loops,
    overlaps,
)

LARGE = cases.matmul_case(float16, 33, 136, 200, 40, layout="NT")
STEM = cases.convolution_case(
    float16, channels=(3, 64), size=(17, 19), kernel=(7, 7), stride=(2, 2), padding=(3, 3)
)
# The gradients of GPT-2's last layer read lines of 50,257 logits, along the depth and across it.
VOCABULARY = [
    cases.matmul_case(float16, 1, 128, 128, 50257, layout="NN"),
    cases.matmul_case(float16, 1, 50257, 128, 128, layout="TN"),
]
OTHERS = [
    cases.matmul_case(float16, 1, 64, 64, 64, layout="TN"),
    cases.matmul_case(bfloat16, 33, 136, 200, 40, layout="TN"),
    cases.convolution_case(
        float16, batch=4, channels=(72, 72), size=(64, 65), kernel=(2, 2), padding=(1, 0)
    ),
    cases.convolution_case(float16, channels=(6, 6), groups=6, size=(8, 7), kernel=(3, 3)),
]


def loops_of(selection, capability):
    plans = (case.launch_plan() for case in selection)
    return [loop for plan in plans for loop in multiplying_loops(plan, capability=capability)]


def assert_full_overlap(loops):
    assert loops
    for loop in loops:
        assert set(overlaps(loop)) == {count(loop, "HMMA")}


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_every_load_overlaps_all_multiplications(capability):
    (loop,) = loops_of([LARGE], capability)
    assert_full_overlap([loop])
    assert count(loop, "PRMT") == 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_they_do_in_every_layout(capability):
    assert_full_overlap(loops_of([STEM, *VOCABULARY, *OTHERS], capability))


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
@pytest.mark.parametrize(("selection", "bits"), [(VOCABULARY, {"128"}), ([STEM], {"64", "128"})])
def test_odd_sizes_are_not_loaded_one_element_at_a_time(capability, selection, bits):
    loops = loops_of(selection, capability)
    loads = [each.name for loop in loops for each in loop if each.name.startswith("LDG")]
    assert {[*name.split("."), "32"][2] for name in loads} == bits


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_cross_entropy_and_the_bias_gradient_load_odd_logits_in_packs(capability):
    launch_plan = step_plan_of(flow.nn.Linear(8, 50257), shape=(64, 8))
    loops = [
        kernel
        for each in launch_plan.kernels
        for kernel in (each.members if isinstance(each, KernelGroup) else [each])
        if isinstance(kernel, Map | Reduce) and sorted(kernel.shape) == [64, 50257]
    ]
    assert len(loops) == 5  # the maximum, the sum, the loss, its gradient and the bias's
    source, launches = describe_launches(launch_plan.with_kernels(loops), capability)
    compiled = compile_for(capability, source=source)
    assert set(compiled.spills.values()) == {0}
    for launch in launches[:-1]:  # The last is the commit.
        code = compiled.sass[launch.name]
        assert "LDG.E.128" in code
        assert not re.search(r"LDG\.E\.[US]16", code)  # Only the logits have 16 bits.
        assert ("STG.E.128" in code) == launch.name.startswith("map")


def test_only_a_convolution_with_odd_groups_plans_single_loads():
    def has_single_loads(case):
        launches = describe_launches(case.launch_plan()).launches
        return any("AlignedReader<__half, 1>" in launch.source for launch in launches)

    assert [has_single_loads(case) for case in (STEM, *VOCABULARY)] == [False] * 3
    assert has_single_loads(OTHERS[-1])


def test_widening_to_float64_rebuilds_a_subnormal_from_its_bits():
    source = describe_launches(subnormals_case().launch_plan()).source
    for code in compile_for((8, 0), source=source).sass.values():
        assert "I2F.F64.U32" in code or "I2F.F64 " in code
