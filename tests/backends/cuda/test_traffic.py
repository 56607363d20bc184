"""What whole steps move through a GPU's memory, by their launch plans."""

import numpy as np
import pytest

import amptutor as flow
from amptutor.backends.cuda import describe_launches
from amptutor.kernels.primitives import FusedAttention, written
from tests.backends.cuda.launch_plans import gpu_plan_of, step_plan_of
from tests.backends.cuda.machine_code import compile_for
from tests.backends.cuda.traffic import epilogue_bytes, map_and_reduction_bytes
from tests.engine import minimizing, weights


@pytest.mark.slow
def test_resnet_50_moves_little_in_maps_and_reductions():
    launch_plan = step_plan_of(flow.models.ResNet50(), shape=(64, 3, 224, 224))
    # With a pass for each sum, for relu's gradient and for each block of taps, it is 21.7 GB.
    assert map_and_reduction_bytes(launch_plan) < 13.7e9
    assert epilogue_bytes(launch_plan) < 1.9e9


def attention_plan(*, shape=(2, 12, 1024, 64), mask=None, amp=flow.float16, **options):
    """A step that trains query, key and value, and the mask if that is a parameter."""
    model = weights(**{name: np.zeros(shape, np.float32) for name in ("query", "key", "value")})
    if isinstance(mask, flow.nn.Parameter):
        model.mask = mask

    def loss():
        attend = flow.nn.functional.scaled_dot_product_attention
        return attend(model.query, model.key, model.value, mask, **options).square().mean()

    return gpu_plan_of(minimizing(loss, model, flow.optim.SGD(model.parameters(), lr=0.1), amp=amp))


def largest_written(launch_plan):
    return max(buffer.size for kernel in launch_plan.kernels for buffer in written(kernel))


@pytest.mark.parametrize("amp", [flow.float16, flow.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True, "dropout_p": 0.1}),
        (np.ones((2, 1, 1, 1024), bool), {}),
        (np.zeros((1024, 1024), np.float32), {"scale": 1.0}),
        (np.zeros((12, 1, 1024), np.float32), {}),
    ],
    ids=["plain", "causal dropout", "padding", "additive", "by head"],
)
def test_attention_writes_nothing_as_large_as_its_scores(amp, mask, options):
    mask = None if mask is None else flow.tensor(mask)
    launch_plan = attention_plan(mask=mask, amp=amp, **options)
    assert largest_written(launch_plan) == 2 * 12 * 1024 * 64
    assert launch_plan.memory.size < 2 * 12 * 1024 * 1024 * 2


def test_scores_that_a_learned_mask_needs_are_written_and_not_computed_again():
    launch_plan = attention_plan(shape=(2, 96, 8), mask=flow.nn.Parameter(flow.zeros(96, 96)))
    assert largest_written(launch_plan) == 2 * 96 * 96
    assert not any(isinstance(kernel, FusedAttention) for kernel in launch_plan.kernels)


@pytest.mark.slow
def test_attention_compiles_to_tensor_cores_without_spills():
    capability, launch_plan = (9, 0), attention_plan(is_causal=True)
    fused = [kernel for kernel in launch_plan.kernels if isinstance(kernel, FusedAttention)]
    source, launches = describe_launches(launch_plan.with_kernels(fused), capability)
    compiled = compile_for(capability, source=source)
    assert set(compiled.spills.values()) == {0}
    assert sum("HMMA" in compiled.sass[launch.name] for launch in launches) == 7
