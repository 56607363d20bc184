"""Every kind of kernel against NumPy."""

import numpy as np
import pytest

from amptutor.backends import CPU
from amptutor.backends.cuda import describe_launches, launches
from amptutor.backends.cuda.comparison import Case, integers, reals, reductions
from amptutor.formats.dtypes import bfloat16, float16, float32
from amptutor.kernels import contractions
from amptutor.kernels.formulas import unfused
from amptutor.kernels.primitives import (
    Buffer,
    Convolution,
    FusedEpilogue,
    KernelGroup,
    LaunchPlan,
    Matmul,
)
from tests.backends.cuda import cases

ALL_CASES = [
    *(pytest.param(case, id=case.name) for case in cases.QUICK),
    *(pytest.param(case, id=case.name, marks=pytest.mark.slow) for case in cases.SLOW),
]


@pytest.mark.parametrize("case", ALL_CASES)
def test_equals_numpy(backend, case):
    assert case.difference(backend) is None


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_casts_round_every_tie_as_numpy_does(backend, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy).astype(np.float32)
    normal = np.sort(halves[np.isfinite(halves) & ((halves == 0) | (abs(halves) > 1e-37))])
    ties = (normal[:-1] / 2 + normal[1:] / 2)[abs(normal[1:]) > 1e-36]
    values = np.concatenate([normal, ties, *(np.nextafter(ties, end) for end in (-np.inf, np.inf))])
    case = Case(name="cast", function=lambda x: [x.stored(dtype=dtype)], inputs=[values])
    assert case.run(backend)[0].tobytes() == case.run(CPU)[0].tobytes()


FINISHED = {
    "ragged": cases.matmul_case(float16, 3, 65, 67, 33),
    "split": cases.matmul_case(float16, 1, 5, 3, 1031),
    "float32": cases.matmul_case(float32, 3, 65, 67, 33),
    "convolutions": next(case for case in cases.QUICK if case.name.startswith("convolution")),
    "stem": next(case for case in cases.QUICK if "(3, 8)" in case.name),
}


@pytest.mark.parametrize("name", FINISHED)
@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("extras", ["", "addend", "addend relu", "addend gate"])
def test_a_fused_residual_and_relu_round_as_separate_ops(backend, name, widens, extras):
    case = FINISHED[name]
    # Sums beyond 2,048 are inexact in float16, so a rounding that is left out shows.
    arrays = [x * x.dtype.type(23) for x in case.inputs]
    plain = case.launch_plan()
    for kernel in (k for k in plain.kernels if isinstance(k, Matmul | Convolution)):
        dtype, size = kernel.target.dtype, kernel.target.size
        target = Buffer(size=size, dtype=dtype.compute if widens else dtype)
        role = kernel.computes if isinstance(kernel, Convolution) else "target"
        addend, gate = (Buffer(size=size, dtype=dtype) for _ in range(2))
        fused = FusedEpilogue(
            kernel._replace(**{role: target}),
            dtype,
            addend=addend if "addend" in extras else None,
            relu="relu" in extras,
            gate=gate if "gate" in extras else None,
        )
        launch_plan = LaunchPlan((*plain.inputs, addend, gate), (), kernels=(), outputs=(target,))
        given = list(
            zip([*arrays, *reals(dtype, (size,), (size,))], launch_plan.inputs, strict=True)
        )
        results = []
        for each, kernels in ((backend, [fused]), (CPU, unfused(fused))):
            inputs = [each.upload(x, dtype=buffer.dtype) for x, buffer in given]
            (output,) = each.run(launch_plan.with_kernels(kernels), inputs=inputs)
            results.append(each.download(output, dtype=target.dtype))
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("shape", "axis"), [((3000, 64), 0), ((3, 70000), 1)])
def test_reductions_that_share_a_loop_keep_their_bits(backend, shape, axis):
    arrays = list(np.random.default_rng(seed=0).normal(size=(2, *shape)).astype(np.float16))
    case = Case("sums", lambda x, y: [v.sum(axes=axis) for v in (x, x * y, x * x)], arrays)
    apart = case.launch_plan()
    together = apart.with_kernels([KernelGroup(apart.kernels)])
    assert [len(describe_launches(plan).launches) for plan in (apart, together)] == [6, 2]
    outputs = backend.run(together, inputs=[backend.upload(x, dtype=float16) for x in arrays])
    found = [backend.download(output, dtype=float32).tobytes() for output in outputs]
    assert found == [x.tobytes() for x in case.run(backend)]


def test_sums_of_real_numbers_are_accurate_and_repeatable(backend):
    generator = np.random.default_rng(seed=0)
    left, right = (generator.random(size=(rows, 4001)).astype(np.float16) for rows in (5, 3))
    case = Case(
        name="sums",
        function=lambda a, b: [contractions.matmul(a, b.swap(), rounded=False), a.sum()],
        inputs=[left, right],
    )
    product, total = case.run(backend)
    exact = left.astype(np.float64) @ right.astype(np.float64).T
    # Tensor cores truncate their sums. Accumulating in float16 would be off by over 1e-3.
    np.testing.assert_allclose(product, exact.ravel(), rtol=3e-5)
    np.testing.assert_allclose(total, left.sum(dtype=np.float64), rtol=1e-6)
    assert [x.tobytes() for x in case.run(backend)] == [product.tobytes(), total.tobytes()]


@pytest.mark.slow
def test_indices_of_64_bits(backend, monkeypatch):
    monkeypatch.setattr(launches, "INDEX_LIMIT", 0)
    for case in (
        Case(name="views", function=cases.views, inputs=reals(float16, (48, 48), (48, 48))),
        Case(name="sums", function=reductions, inputs=integers(float32, (300, 264))),
        cases.ragged_case(float16),
    ):
        for launch in describe_launches(case.launch_plan()).launches:
            assert "unsigned long long count" in launch.source
        assert case.difference(backend) is None
