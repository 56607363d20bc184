"""The claims of the notebook on master weights."""

import math

import pytest

import amptutor as flow

pytestmark = pytest.mark.slow


def loop(update, before="pass", result="weight"):
    return f"""
def descend(weight, gradient_at, lr, steps):
    {before}
    for _ in range(steps):
        weight = weight - {update}
    return {result}
"""


WIDE = "lr * gradient_at(weight.half()).float()"
RIGHT_ANSWERS = {
    "check_lost_update": [
        "largest_lost_update = 1 / 256",
        "largest_lost_update = 0.004",
        "largest_lost_update = np.float32(0.0078125) / 2",
    ],
    "check_master_loop": [
        loop(WIDE, result="weight.half()"),
        loop("lr * gradient_at(weight.to(flow.float16)).item()", result="weight.item()"),
        loop("gradient_at(weight.half()).double() * lr", before="weight = weight.double()"),
        """
def descend(weight, gradient_at, lr, steps):
    master = flow.nn.Parameter(weight)
    sgd = flow.optim.SGD([master], lr=lr)
    for _ in range(steps):
        master.grad = gradient_at(master.detach().half()).float()
        sgd.step()
    return master
""",
    ],
}
WRONG_ANSWERS = {
    "check_lost_update": [
        ("largest_lost_update = 2**-7", "the whole gap"),
        ("largest_lost_update = 2**-9", "so are larger updates"),
        ("largest_lost_update = 2**-11", "so are larger updates"),
        ("largest_lost_update = 0.1", "no longer 1"),
        ("largest_lost_update = -8", "a positive size"),
        ("largest_lost_update = 1 + 2**-8", "the update alone"),
    ],
    "check_master_loop": [
        ("", "still 1"),
        (loop("lr * gradient_at(weight)"), "was given float32"),
        (loop("lr * gradient_at(copy).float()", "copy = weight.half()"), "Cast in each step"),
        (loop("lr * gradient", "gradient = gradient_at(weight.half()).float()"), "not 1."),
        (loop("lr * gradient_at(weight.half())"), "widen the gradient first"),
        (loop("(lr * gradient_at(weight.half())).float()"), "widen the gradient first"),
        (loop(f"-{WIDE}"), "ends at 1.0100"),
        (loop(WIDE, before="weight = weight.half()"), "cast only the copy"),
        (loop(WIDE, "weight = weight.half().float()", "weight.half()"), "cast only the copy"),
        (loop(WIDE, result="None"), "returns nothing"),
    ],
}


def test_small_updates_round_away(lesson):
    assert lesson.final[flow.float32] == pytest.approx(0.9, abs=1e-4)
    assert lesson.final[flow.float16] == lesson.final[flow.bfloat16] == 1


def test_half_weights_learn_something_and_amp_learns_as_float32_does(lesson):
    accuracy = lesson.accuracy
    assert accuracy["float32"] > 0.85
    assert accuracy["bfloat16 AMP"] == pytest.approx(accuracy["float32"], abs=0.01)
    assert 0.25 < accuracy["bfloat16 weights"] < accuracy["float32"] - 0.15


def test_nearly_all_half_weights_are_frozen(lesson):
    assert lesson.moved["bfloat16 weights"] < 0.05
    assert 0.5 < lesson.moved["bfloat16 AMP"] < 1 and 0.5 < lesson.moved["float32"] < 1


def test_a_weight_is_half_only_between_its_two_casts(lesson):
    step = lesson.step.stages["train_step"]
    life = [(node.phase, str(node.dtype)) for node in step if node.shape == (10, 64)]
    assert list(dict.fromkeys(life)) == [
        ("forward", "float32"),
        ("forward", "bfloat16"),
        ("backward", "bfloat16"),
        ("backward", "float32"),
        ("update", "float32"),
    ]


def test_the_half_copy_climbs_stairs_where_the_converted_weight_stands_still(lesson):
    assert len(set(lesson.converted[:, lesson.chosen])) == 1
    assert len(set(lesson.master)) > 90 and 4 <= len(set(lesson.half_copy)) < 50


def test_each_format_has_its_own_weakness(lesson):
    in_float16, in_bfloat16 = zip(*lesson.sums.values(), strict=True)
    assert in_float16 == (math.inf, 0, 257)
    assert in_bfloat16[:2] == (69632, pytest.approx(1e-8, rel=2**-8, abs=0))
    assert in_bfloat16[2] == 256


def test_amp_saves_memory_only_at_a_large_batch(lesson):
    small, large = lesson.costs.values()
    assert small.with_amp.total > small.without_amp.total
    assert large.with_amp.total < large.without_amp.total


def test_kahan_hugs_the_true_path_and_stochastic_rounding_wanders_around_it(lesson):
    nearest, stochastic, kahan = (abs(path - lesson.true_path) for path in lesson.paths.values())
    assert nearest[-1] == pytest.approx(0.09)
    assert kahan.max() < 2**-8 < stochastic.max() < 0.045


def test_both_learn_as_float32_does_with_no_master(lesson):
    for way in ("stochastic", "kahan"):
        assert lesson.without_master[way] == pytest.approx(lesson.accuracy["float32"], abs=0.02)
