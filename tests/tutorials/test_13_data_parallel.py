import numpy as np
import pytest

pytestmark = pytest.mark.slow


def step(*lines):
    return "\n    ".join(["def finish_step(gradient, all_reduce, ranks):", *lines])


MEAN = "mean = all_reduce(gradient) / ranks"
WRONG_ANSWERS = {
    "check_scales": [
        ("scales = [512, 1024, 512]", "checks the sum"),
        ("scales = [256, 256, 256]", "however many ranks"),
        ("scales = [1024, 1024, 1024]", "is an overflow"),
        ("scales = [512]", "each of the 3"),
    ],
    "check_step": [
        ("", "the others hang"),
        (step("return all_reduce(gradient)"), "the mean gradient"),
        (step(MEAN, "return mean if np.isfinite(gradient) else None"), "did not skip"),
        (step(MEAN, "return None if np.isinf(mean) else mean"), "NaN"),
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
