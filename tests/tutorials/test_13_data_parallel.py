import numpy as np
import pytest

pytestmark = pytest.mark.slow


def step(*lines):
    return "\n    ".join(["def finish_step(gradient, all_reduce, ranks):", *lines])


MEAN = "mean = all_reduce(gradient) / ranks"
IF_FINITE = "return mean if np.isfinite(mean) else None"
RIGHT_ANSWERS = {
    "check_scales": [
        "scales = 3 * [1024 * 0.5]",
        "scales = np.full(3, 2**9)",
        "scales = (512.0, 512.0, 512.0)",
    ],
    "check_step": [
        step("mean = all_reduce(gradient / ranks)", IF_FINITE),
        step("total = all_reduce(gradient)", "if np.isfinite(total): return total / ranks"),
        step("if all_reduce(int(not np.isfinite(gradient))): return None", MEAN, "return mean"),
        step(
            "total, bad = all_reduce(np.array([gradient, not np.isfinite(gradient)]))",
            "return None if bad else total / ranks",
        ),
    ],
}
WRONG_ANSWERS = {
    "check_scales": [
        ("scales = [512, 1024, 512]", "checks the sum"),
        ("scales = [256, 256, 256]", "however many ranks"),
        ("scales = [1024, 1024, 1024]", "is an overflow"),
        ("scales = [2048, 2048, 2048]", "does not lead to 2048"),
        ("scales = [512]", "each of the 3"),
    ],
    "check_step": [
        ("", "the others hang"),
        (step("return all_reduce(gradient)"), "the mean gradient"),
        (step("mean = gradient", IF_FINITE), "the mean gradient"),
        (step("mean = all_reduce(gradient) / 2", IF_FINITE), "the mean gradient, -3"),
        (step(MEAN, "return np.isfinite(mean) and mean or None"), "the mean gradient, 0"),
        (step(MEAN, "return mean if np.isfinite(gradient) else None"), "return [inf, None]"),
        (step(MEAN, "return None if np.isinf(mean) else mean"), "The sum is nan"),
        (step("return all_reduce(gradient if np.isfinite(gradient) else 0) / ranks"), "must skip"),
        (step(MEAN, "return None if mean == np.inf or mean != mean else mean"), "The sum is -inf"),
    ],
}


def test_apart_only_the_rank_that_overflows_skips(lesson):
    first, second = lesson.apart
    assert np.flatnonzero(first["skipped"]).tolist() == [90]
    assert np.flatnonzero(second["skipped"]).tolist() == [30, 50]


def test_together_both_skip_and_keep_the_same_weights(lesson):
    first, second = lesson.together
    assert np.flatnonzero(first["skipped"]).tolist() == [30, 50, 90]
    assert all(np.array_equal(first[key], second[key]) for key in first)
    assert first["accuracy"] > 0.85
